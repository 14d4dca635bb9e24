# The Vulkan back end's tests run on a GPU, or else on lavapipe, under the validation layers. Lavapipe takes too long
# to compile every test's shaders, so these cases are those that cover each operation, weight type and KV type.
# gpu.cmake has them all.
file(GLOB vulkan_drivers /usr/share/vulkan/icd.d/*.json /etc/vulkan/icd.d/*.json)
if(NOT has_vulkan OR NOT vulkan_drivers OR RIFFLE_SANITIZE)
  return()
endif()

function(add_vulkan_tests program variant)
  foreach(case ${ARGN})
    set(name ${variant}_${case})
    string(REPLACE "*" "all" name ${name})
    add_test(NAME ${name} COMMAND ${program} ${variant} test_${case})
    set_tests_properties(${name} PROPERTIES FAIL_REGULAR_EXPRESSION "Validation (Error|Warning);Running 0 test"
      ENVIRONMENT "VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation;GALLIVM_PERF=nopt;LP_NUM_THREADS=1")
  endforeach()
endfunction()

add_vulkan_tests(test_vulkan vulkan *)
add_vulkan_tests(test_ops_rows vulkan embed feed_forward add activate encoder_ops norm_into convolve_add top_k)
add_vulkan_tests(test_ops_rows vulkan-plain output_scales expert_options rotations)
add_vulkan_tests(test_ops_attention vulkan quantised_kv bidirectional_attention_and_probe optional_operands
  multimodal_rope prefill_in_a_window)
add_vulkan_tests(test_ops_delta_net vulkan delta_net rejected_draft_tokens_leave_no_trace_in_a_delta_net)
add_vulkan_tests(test_ops_placement vulkan streamed_and_rewritten_experts given_routing)
