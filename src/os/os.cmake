# Each system's own files and settings.
if(WIN32)
  set(os_folders windows)
elseif(APPLE)
  set(os_folders posix macos)
else()
  set(os_folders posix linux)
endif()
list(TRANSFORM os_folders REPLACE "(.+)" "${CMAKE_CURRENT_LIST_DIR}/\\1/*.c")
file(GLOB os_sources CONFIGURE_DEPENDS ${os_folders})

# The line editor goes in `cli`, so that only the commands need libedit.
set(terminal_source ${os_sources})
list(FILTER terminal_source INCLUDE REGEX "/terminal\\.c$")
list(REMOVE_ITEM os_sources ${terminal_source})
target_sources(core PRIVATE ${os_sources})
target_sources(cli PRIVATE ${terminal_source})
if(NOT WIN32)
  pkg_check_modules(EDIT REQUIRED IMPORTED_TARGET libedit)
  target_link_libraries(cli PUBLIC PkgConfig::EDIT)
endif()

if(WIN32 OR APPLE)
  find_package(Iconv REQUIRED)
  target_link_libraries(core PUBLIC Iconv::Iconv)
  target_compile_options(core PUBLIC "SHELL:-include os/gnu.h")
endif()

if(WIN32)
  if(NOT CMAKE_C_COMPILER_ID STREQUAL "Clang") # GCC does not align the stack for AVX on Windows
    message(FATAL_ERROR "On Windows, riffle needs clang and the UCRT; build it in MSYS2's CLANG64 shell.")
  endif()
  enable_language(RC)
  target_compile_definitions(core PUBLIC _WIN32_WINNT=0x0A00 _POSIX_THREAD_SAFE_FUNCTIONS __USE_MINGW_ANSI_STDIO=0)
  target_link_libraries(core PUBLIC bcrypt pthread winmm ws2_32)
  target_link_options(core PUBLIC LINKER:--stack,8388608) # for every thread: see RF_STACK_BYTES
  target_sources(riffle PRIVATE ${CMAKE_CURRENT_LIST_DIR}/windows/riffle.rc)
endif()
