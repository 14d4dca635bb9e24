# Runs test_ops_* for 64-bit Arm under qemu-user, on a machine of another kind. It builds only the back ends, so it
# needs few Arm libraries. On Debian, after `dpkg --add-architecture arm64`:
#
#   apt-get install gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user libcmocka-dev:arm64 libutf8proc-dev:arm64
#   cmake -S tests/arm -B build/arm && cmake --build build/arm && ctest --test-dir build/arm
cmake_minimum_required(VERSION 3.22)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu)
project(riffle_arm LANGUAGES C)

get_filename_component(root ../.. ABSOLUTE)
add_compile_options(-std=c11 -O2 -Wall -Wextra -Wshadow -Werror -ffp-contract=off -idirafter /usr/include)
find_library(cmocka_library cmocka REQUIRED)
find_library(utf8proc_library utf8proc REQUIRED)

file(GLOB sources ${root}/src/backend/*.c ${root}/src/backend/ref/*.c)
foreach(name base/buf base/error base/log base/memory base/size base/str base/utf8 base/wildcard format/quantise format/types
    os/file os/folder os/gpus os/linux/machine os/pool os/posix/fs os/posix/io os/posix/library os/posix/pages
    os/random os/thread)
  list(APPEND sources ${root}/src/${name}.c)
endforeach()
add_library(core STATIC ${sources})
target_include_directories(core PUBLIC ${root}/src)
target_compile_definitions(core PUBLIC _GNU_SOURCE)
include(${root}/src/backend/cpu/cpu.cmake)

target_sources(core PRIVATE ${root}/tests/support/check.c ${root}/tests/support/rig.c ${root}/tests/support/scenario.c)
target_include_directories(core PUBLIC ${root}/tests)
target_link_libraries(core PUBLIC ${cmocka_library} ${utf8proc_library} m)

enable_testing()
foreach(name test_ops_rows test_ops_attention test_ops_delta_net)
  add_executable(${name} ${root}/tests/unit/${name}.c)
  target_link_libraries(${name} PRIVATE core)
  add_test(NAME ${name} COMMAND ${name} cpu)
endforeach()
