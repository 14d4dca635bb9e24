# unit/test_*.c are cmocka programs that ctest runs. drivers/*.c expose a part of the core to the Python tests.
# support/*.c is shared by both. fuzz/*.c are libFuzzer targets, which tools/fuzz.py runs.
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
if(WIN32 OR APPLE) # the Python tests run only on Linux
  list(FILTER program_sources EXCLUDE REGEX /drivers/)
endif()
if(NOT has_vulkan)
  list(FILTER program_sources EXCLUDE REGEX "/test_vulkan")
endif()
foreach(source ${program_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  add_dependencies(test_programs ${name})
  if(name MATCHES "^test_" AND NOT name STREQUAL "test_vulkan")
    add_test(NAME ${name} COMMAND ${name})
  endif()
endforeach()

if(WIN32 OR APPLE) # the rest needs Linux and its linker
  return()
endif()

include(vulkan.cmake)
include(gpu.cmake)

add_library(keep_libraries OBJECT keep_libraries.c)
if(RIFFLE_SANITIZE STREQUAL "address")
  target_sources(test_support INTERFACE $<TARGET_OBJECTS:keep_libraries>)
  target_sources(riffle PRIVATE $<TARGET_OBJECTS:keep_libraries>)
endif()

# Other builds only compile the fuzz targets, which shows them to the linter.
add_custom_target(fuzzers)
set(stand_ins_dialects rf_exchange_send rf_exchange_stream rf_exchange_wanted rf_exchange_add_header rf_exchange_header
  rf_exchange_id rf_exchange_method rf_exchange_path rf_exchange_reserve rf_exchange_shrink_reservation rf_fetch_run
  rf_worker_start rf_lease_keep_alive rf_registry_find rf_registry_state) # see fuzz/offline.h
set(stand_ins_upstream ${stand_ins_dialects})
set(stand_ins_retrieval ${stand_ins_dialects} rf_engine_embed rf_engine_reranker rf_engine_rerank rf_call_forward
  rf_call_ask_upstream)
list(APPEND stand_ins_dialects rf_process_run)
set(stand_ins_config rf_file_read rf_is_draft_head rf_env_set)
set(stand_ins_documents rf_process_run rf_io_read)
file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/*.c)
foreach(source ${fuzz_sources})
  get_filename_component(name ${source} NAME_WE)
  if(RIFFLE_SANITIZE STREQUAL "address")
    add_executable(fuzz_${name} ${source})
    list(TRANSFORM stand_ins_${name} PREPEND "LINKER:--wrap=")
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer ${stand_ins_${name}})
  else()
    add_library(fuzz_${name} OBJECT ${source})
  endif()
  target_link_libraries(fuzz_${name} PRIVATE cli test_support)
  add_dependencies(fuzzers fuzz_${name})
endforeach()
add_dependencies(fuzzers riffle) # it converts the seeds of fuzz_gguf

include(faults/faults.cmake)

add_executable(scripted_riffle ${PROJECT_SOURCE_DIR}/src/cli/main.c scripted/scripted.c)
target_link_libraries(scripted_riffle PRIVATE cli)
target_link_options(scripted_riffle PRIVATE
  LINKER:--wrap=rf_generator_new LINKER:--wrap=rf_generation_new LINKER:--wrap=rf_generation_next)
add_dependencies(test_programs scripted_riffle)
