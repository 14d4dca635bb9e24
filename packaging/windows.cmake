# The zip for Windows: riffle.exe, each library that it needs and that Windows lacks, their licences, and the manual.
find_file(curl_library NAMES libcurl-4.dll libcurl.dll PATHS ${LIBS_libcurl_PREFIX} PATH_SUFFIXES bin REQUIRED)
get_filename_component(library_folder ${curl_library} DIRECTORY)

install(TARGETS riffle DESTINATION .)
install(CODE "set(library_folder \"${library_folder}\")
  set(CMAKE_GET_RUNTIME_DEPENDENCIES_COMMAND \"${CMAKE_OBJDUMP}\")")
install(CODE [[
  set(CMAKE_GET_RUNTIME_DEPENDENCIES_PLATFORM windows+pe)
  set(CMAKE_GET_RUNTIME_DEPENDENCIES_TOOL objdump)
  file(GET_RUNTIME_DEPENDENCIES EXECUTABLES $<TARGET_FILE:riffle> DIRECTORIES ${library_folder}
    PRE_EXCLUDE_REGEXES "^(api|ext)-ms-" POST_INCLUDE_REGEXES "^${library_folder}" POST_EXCLUDE_REGEXES "."
    RESOLVED_DEPENDENCIES_VAR libraries UNRESOLVED_DEPENDENCIES_VAR system_libraries)
  file(INSTALL ${libraries} DESTINATION ${CMAKE_INSTALL_PREFIX} FOLLOW_SYMLINK_CHAIN)
]])
install(DIRECTORY ${library_folder}/../share/licenses DESTINATION . OPTIONAL)
install(FILES CHANGELOG.md LICENSE README.md DESTINATION .)
install(DIRECTORY docs DESTINATION .)

set(CPACK_GENERATOR ZIP)
string(TOLOWER riffle-${PROJECT_VERSION}-windows-${CMAKE_SYSTEM_PROCESSOR} CPACK_PACKAGE_FILE_NAME)
set(CPACK_STRIP_FILES ON)
include(CPack)
