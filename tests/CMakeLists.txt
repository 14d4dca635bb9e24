# unit/test_*.c are cmocka programs that ctest runs. drivers/*.c expose a part of the core to the Python tests.
# support/*.c is shared by both.
pkg_check_modules(CMOCKA IMPORTED_TARGET cmocka)
if(NOT CMOCKA_FOUND)
  return()
endif()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_compile_definitions(test_support PUBLIC RF_TINY_MODELS="${CMAKE_BINARY_DIR}/tiny")
target_link_libraries(test_support PUBLIC core PkgConfig::CMOCKA)

add_custom_target(test_programs)
file(GLOB program_sources CONFIGURE_DEPENDS unit/test_*.c drivers/*.c)
foreach(source ${program_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  add_dependencies(test_programs ${name})
  if(name MATCHES "^test_")
    add_test(NAME ${name} COMMAND ${name})
  endif()
endforeach()
