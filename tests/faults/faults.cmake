# failing_riffle is riffle linked a second time, with the calls that failing.c wraps. sweep.py makes them fail.
set(failing_source ${CMAKE_CURRENT_LIST_DIR}/failing.c)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${failing_source})
file(STRINGS ${failing_source} wrappers REGEX "^(FALLIBLE|WRAP)\\(")
list(TRANSFORM wrappers REPLACE "^[A-Z]+\\([^,]+, ([A-Za-z0-9_]+),.*" "LINKER:--wrap=\\1")

add_executable(failing_riffle ${PROJECT_SOURCE_DIR}/src/cli/main.c ${failing_source} $<TARGET_OBJECTS:keep_libraries>)
target_link_libraries(failing_riffle PRIVATE cli)
target_link_options(failing_riffle PRIVATE ${wrappers})
add_dependencies(test_programs failing_riffle)

# LeakSanitizer needs only the link, so an ordinary build has it too, wherever it works.
if(NOT RIFFLE_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  include(CheckCSourceRuns)
  set(CMAKE_REQUIRED_LINK_OPTIONS -fsanitize=leak)
  check_c_source_runs("int main(void) { return 0; }" HAS_LEAK_SANITIZER)
  unset(CMAKE_REQUIRED_LINK_OPTIONS)
  if(HAS_LEAK_SANITIZER)
    target_link_options(failing_riffle PRIVATE -fsanitize=leak)
  endif()
endif()
