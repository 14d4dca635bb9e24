# The files that `make install` and `make package` install. No file names the prefix, so a tarball can be unpacked anywhere.
if(WIN32)
  include(packaging/windows.cmake)
  return()
endif()
include(GNUInstallDirs)

add_executable(describe packaging/describe.c packaging/manual.c packaging/completion.c)
target_link_libraries(describe PRIVATE cli)
set(described ${CMAKE_CURRENT_BINARY_DIR}/described)
add_custom_command(
  OUTPUT ${described}/riffle.1.gz ${described}/riffle ${described}/_riffle ${described}/riffle.fish
  COMMAND ${CMAKE_COMMAND} -E make_directory ${described}
  COMMAND describe man > ${described}/riffle.1
  COMMAND gzip -9nf ${described}/riffle.1
  COMMAND describe bash > ${described}/riffle
  COMMAND describe zsh > ${described}/_riffle
  COMMAND describe fish > ${described}/riffle.fish
  DEPENDS describe
  COMMENT "Writing the man page and the shells' completions")
add_custom_target(descriptions ALL DEPENDS ${described}/riffle.1.gz)

set(CMAKE_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
install(TARGETS riffle)
install(FILES ${described}/riffle.1.gz DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES ${described}/riffle DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES ${described}/riffle.fish DESTINATION ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d)
# Under /usr, Debian's zsh looks in a folder of its own. The prefix is known only when this is run.
install(CODE "
  set(folder site-functions)
  if(CMAKE_INSTALL_PREFIX MATCHES \"/usr/?$\" AND EXISTS /etc/debian_version)
    set(folder vendor-completions)
  endif()")
install(FILES ${described}/_riffle DESTINATION "${CMAKE_INSTALL_DATADIR}/zsh/\${folder}")
if(NOT APPLE)
  install(FILES packaging/riffle.service DESTINATION lib/systemd/system)
endif()
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} RENAME copyright)
install(FILES CHANGELOG.md README.md DESTINATION ${CMAKE_INSTALL_DOCDIR} OPTIONAL)
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR})

set(CPACK_GENERATOR TGZ)
if(EXISTS /etc/debian_version)
  list(APPEND CPACK_GENERATOR DEB)
endif()
string(TOLOWER riffle-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR} CPACK_PACKAGE_FILE_NAME)
set(CPACK_PACKAGE_CONTACT "The riffle developers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "local language model server that is quick on long prompts")
set(CPACK_PACKAGE_DESCRIPTION "It answers OpenAI, Anthropic and Ollama clients on the CPU or a GPU. It caches
prompts, compresses long ones, and decodes speculatively.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON) # the libraries, at the versions that it was linked with
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libvulkan1, mesa-vulkan-drivers")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "poppler-utils, poppler-data") # pdftotext, and its tables for Chinese, Japanese and Korean
file(GLOB CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA packaging/debian/*)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
