cmake_minimum_required(VERSION 3.22)
project(riffle VERSION 0.2.0 LANGUAGES C)

include(CMakeDependentOption)
cmake_dependent_option(RIFFLE_CUDA "Build the CUDA back end if nvcc is found" ON "NOT WIN32;NOT APPLE" OFF)
option(RIFFLE_VULKAN "Build the Vulkan back end if its headers and glslang are found" ON)
option(RIFFLE_WERROR "Treat warnings as errors" OFF)
set(RIFFLE_SANITIZE "" CACHE STRING "With clang: address (which brings UBSan and the fuzzers too) or thread")

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O2 -g1") # assertions stay on

# The compiler may not fuse a multiply with an add on its own: results must not depend on how a loop was unrolled.
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wstrict-prototypes;-ffp-contract=off>")
if(RIFFLE_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Werror>")
endif()

include(tests/sanitize.cmake)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBS REQUIRED IMPORTED_TARGET
  jansson libcrypto libcurl libmicrohttpd libpcre2-8 libutf8proc libxxhash uchardet
  libjpeg libpng libwebp libwebpdemux zlib)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER core_sources EXCLUDE REGEX "/src/(cli|backend/cpu|backend/cuda|backend/vulkan|os/[a-z]+)/")
file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)

add_library(core STATIC ${core_sources})
target_include_directories(core PUBLIC src)
target_compile_definitions(core PUBLIC _GNU_SOURCE RF_VERSION="${PROJECT_VERSION}")
target_link_libraries(core PUBLIC PkgConfig::LIBS Threads::Threads m ${CMAKE_DL_LIBS})
include(src/backend/cpu/cpu.cmake OPTIONAL)
include(src/backend/cuda/cuda.cmake OPTIONAL)
include(src/backend/vulkan/vulkan.cmake OPTIONAL)

# Makes a file part of the program, as `const rf_str SYMBOL`. A NUL follows its bytes.
function(embed_file symbol path)
  file(READ ${path} hex HEX)
  string(REGEX REPLACE ".." "0x\\0," bytes "${hex}")
  file(CONFIGURE OUTPUT embedded/${symbol}.c CONTENT [[
#include "base/str.h"
static const unsigned char bytes[] = {${bytes} 0};
const rf_str ${symbol} = {(const char *)bytes, sizeof bytes - 1};
]])
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  target_sources(core PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded/${symbol}.c)
endfunction()

embed_file(rf_catalog_json src/hub/catalog.json)

file(GLOB page_files CONFIGURE_DEPENDS src/server/dashboard/page/*)
foreach(path ${page_files})
  get_filename_component(name ${path} NAME)
  string(MAKE_C_IDENTIFIER rf_page_${name} symbol)
  embed_file(${symbol} ${path})
endforeach()

list(FILTER cli_sources EXCLUDE REGEX "/main\\.c$")
add_library(cli STATIC ${cli_sources})
target_link_libraries(cli PUBLIC core)
add_executable(riffle src/cli/main.c)
target_link_libraries(riffle PRIVATE cli)
include(src/os/os.cmake)
include(packaging/packaging.cmake)

# One program for each file in bench/, built on request: `make benches`.
add_custom_target(benches)
file(GLOB bench_sources CONFIGURE_DEPENDS bench/*.c)
foreach(source ${bench_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(bench_${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(bench_${name} PRIVATE core)
  add_dependencies(benches bench_${name})
endforeach()

enable_testing()
add_subdirectory(tests EXCLUDE_FROM_ALL)
