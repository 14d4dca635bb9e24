# Each system's own files. The line editor goes in `cli`, so that only the commands need libedit.
file(GLOB os_sources CONFIGURE_DEPENDS src/os/posix/*.c src/os/linux/*.c)
list(FILTER os_sources EXCLUDE REGEX "/terminal\\.c$")
target_sources(core PRIVATE ${os_sources})
pkg_check_modules(EDIT REQUIRED IMPORTED_TARGET libedit)
target_sources(cli PRIVATE src/os/posix/terminal.c)
target_link_libraries(cli PUBLIC PkgConfig::EDIT)
