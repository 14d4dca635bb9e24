# The Vulkan back end. Its shaders are compiled to SPIR-V here and embedded, and the loader is opened at run time, so
# the build needs only the headers and glslang. -DRIFFLE_GLSLANG=PATH names another glslang.
if(NOT RIFFLE_VULKAN)
  return()
endif()
find_path(RIFFLE_VULKAN_HEADERS vulkan/vulkan_core.h HINTS $ENV{VULKAN_SDK}/include)
find_program(RIFFLE_GLSLANG NAMES glslang glslangValidator HINTS $ENV{VULKAN_SDK}/bin)
if(RIFFLE_VULKAN_HEADERS)
  file(STRINGS ${RIFFLE_VULKAN_HEADERS}/vulkan/vulkan_core.h has_recent_headers REGEX "define VK_VERSION_1_3 1")
endif()
if(NOT has_recent_headers OR NOT RIFFLE_GLSLANG)
  message(NOTICE "Building without Vulkan, which AMD and Intel GPUs need. Install the Vulkan 1.3 headers and glslang "
    "(libvulkan-dev and glslang-tools on Debian and Ubuntu), and run make again.")
  return()
endif()

set(shader_dir ${CMAKE_CURRENT_LIST_DIR}/shaders)
set(spirv_dir ${CMAKE_BINARY_DIR}/spirv)
set(glslang ${RIFFLE_GLSLANG} --quiet --target-env vulkan1.2 -I${PROJECT_SOURCE_DIR}/src)
file(GLOB shader_includes CONFIGURE_DEPENDS ${shader_dir}/*.glsl ${CMAKE_CURRENT_LIST_DIR}/params.h)
file(GLOB shader_sources CONFIGURE_DEPENDS ${shader_dir}/*.comp)

file(WRITE ${spirv_dir}/probe.comp "#version 450\n#extension GL_KHR_cooperative_matrix : require\nvoid main() {}\n")
execute_process(COMMAND ${glslang} ${spirv_dir}/probe.comp -o ${spirv_dir}/probe.spv
  RESULT_VARIABLE lacks_coopmat OUTPUT_QUIET ERROR_QUIET)
if(lacks_coopmat)
  message(NOTICE "${RIFFLE_GLSLANG} is too old for cooperative matrices, so Vulkan will read prompts several times "
    "more slowly on GPUs that have them. For those, get a later glslang, from the Vulkan SDK or conda-forge, and "
    "run make CMAKE_FLAGS=-DRIFFLE_GLSLANG=PATH.")
endif()

# Defines `rf_vk_NAME_shader` in shaders.c. Further arguments go to glslang.
set(shader_definitions "")
function(add_shader name source)
  set(uses_coopmat false)
  if(name MATCHES "coopmat")
    set(uses_coopmat true)
  endif()
  if(uses_coopmat AND lacks_coopmat)
    set(words "NULL, 0")
  else()
    add_custom_command(OUTPUT ${spirv_dir}/${name}.inc
      COMMAND ${glslang} ${ARGN} -x ${shader_dir}/${source}.comp -o ${spirv_dir}/${name}.inc
      DEPENDS ${shader_dir}/${source}.comp ${shader_includes} COMMENT "Compiling the shader ${name}" VERBATIM)
    set_property(SOURCE ${spirv_dir}/shaders.c APPEND PROPERTY OBJECT_DEPENDS ${spirv_dir}/${name}.inc)
    string(APPEND shader_definitions "static const uint32_t ${name}_words[] = {\n#include \"${name}.inc\"\n};\n")
    set(words "${name}_words, sizeof ${name}_words")
  endif()
  string(APPEND shader_definitions
    "const rf_vk_shader rf_vk_${name}_shader = {\"${name}\", ${words}, ${uses_coopmat}};\n")
  set(shader_definitions "${shader_definitions}" PARENT_SCOPE)
  set(shader_list "${shader_list}&rf_vk_${name}_shader, " PARENT_SCOPE)
endfunction()

foreach(source ${shader_sources})
  get_filename_component(name ${source} NAME_WE)
  add_shader(${name} ${name})
endforeach()
add_shader(gemv_dot gemv -DINTEGER_DOT)
add_shader(matmul_dot matmul -DINTEGER_DOT)
add_shader(matmul_coopmat matmul -DCOOPMAT)
file(CONFIGURE OUTPUT ${spirv_dir}/shaders.c CONTENT [[
#include "backend/vulkan/device.h"
${shader_definitions}
const rf_vk_shader *const rf_vk_shaders[] = {${shader_list}NULL};
]])

file(GLOB vulkan_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
target_sources(core PRIVATE ${vulkan_sources} ${spirv_dir}/shaders.c)
target_compile_definitions(core PUBLIC RF_HAVE_VULKAN)
set(has_vulkan TRUE)
# Only the headers' own folders, so that a cross-compiler does not see the rest of /usr/include.
file(MAKE_DIRECTORY ${spirv_dir}/include)
foreach(folder vulkan vk_video)
  if(EXISTS ${RIFFLE_VULKAN_HEADERS}/${folder})
    file(COPY ${RIFFLE_VULKAN_HEADERS}/${folder} DESTINATION ${spirv_dir}/include FILES_MATCHING PATTERN "*.h")
  endif()
endforeach()
target_include_directories(core SYSTEM PUBLIC ${spirv_dir}/include)
