#include <algorithm>

#include "base/support/error.hpp"
#include "runtime/backends/opencl/loader.hpp"
#include "runtime/device.hpp"

namespace bitlathe::opencl {
namespace {

constexpr int cpu_vector_size = 64;
constexpr cl_device_info sub_group_sizes = 0x4108;  // CL_DEVICE_SUB_GROUP_SIZES_INTEL

bool takes_spirv(cl_device_id device) {
  std::size_t size = 0;  // a driver for OpenCL 1.2 does not know the question
  return loader().device_info.unchecked(device, CL_DEVICE_IL_VERSION, 0, nullptr, &size) == CL_SUCCESS &&
         loader().device_info.words(device, CL_DEVICE_IL_VERSION).find("SPIR-V") != std::string::npos;
}

}  // namespace

// Intel's runtime for CPUs can stand in for its GPUs, with portable bodies. It must never get assembly, which it
// accepts and skips.
Target target_of(cl_device_id device) {
  const std::string extensions = " " + loader().device_info.words(device, CL_DEVICE_EXTENSIONS) + " ";
  const auto offers = [&](std::string_view name) {
    return extensions.find(text(" cl_{} ", name)) != std::string::npos;
  };
  const bool is_cpu = fact_of<cl_device_type>(device, CL_DEVICE_TYPE) == CL_DEVICE_TYPE_CPU;
  std::vector<std::size_t> sizes;
  if (offers("intel_subgroups") && offers("intel_required_subgroup_size") && offers("khr_fp16"))
    sizes = loader().device_info.list<std::size_t>(device, sub_group_sizes);
  // DPAS works on the smallest sub-groups.
  const bool has_dpas = !is_cpu && !sizes.empty() && offers("intel_subgroup_matrix_multiply_accumulate");
  const std::size_t lanes = has_dpas ? std::ranges::min(sizes) : 0;
  const Target& native = target_named(lanes == 8 ? "intel:dg2" : lanes == 16 ? "intel:pvc" : "opencl");

  const Target* forced = forced_target(Family::opencl);
  Target target = forced != nullptr ? *forced : native;
  const std::string model = loader().device_info.words(device, CL_DEVICE_NAME);
  if (target.has("spirv") && !takes_spirv(device))
    throw system_error("BITLATHE_TARGET is spirv, but the OpenCL device {} takes no SPIR-V", model);
  if (target.has("warps") && std::ranges::count(sizes, target.warp_size) == 0) {
    throw system_error("BITLATHE_TARGET is {}, but the OpenCL device {} lacks Intel's sub-groups of {}", target.name,
                       model, target.warp_size);
  }
  if (target.name != native.name)
    std::erase_if(target.features,
                  [&](const std::string& one) { return one == "xe" || "intel:" + one == target.name; });
  target.shared_limit =
      std::min(static_cast<std::int64_t>(fact_of<cl_ulong>(device, CL_DEVICE_LOCAL_MEM_SIZE)), target.shared_limit);
  target.has_float64 &= fact_of<cl_device_fp_config>(device, CL_DEVICE_DOUBLE_FP_CONFIG) != 0;
  if (is_cpu) target.features.emplace_back("on_cpu");
  if (is_cpu && !target.has("warps")) target.vector_size = cpu_vector_size;
  return target;
}

}  // namespace bitlathe::opencl
