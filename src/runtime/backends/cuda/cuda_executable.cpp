#include "runtime/backends/cuda/cuda_executable.hpp"

#include <algorithm>
#include <bit>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "compiler/codegen/codegen.hpp"
#include "runtime/backends/cuda/context.hpp"

namespace bitlathe::cuda {
namespace {

constexpr int max_dynamic_shared = 8;          // CUfunction_attribute
constexpr int shared_carveout = 9;             // CUfunction_attribute
constexpr int programmatic_serialization = 6;  // CUlaunchAttributeID
constexpr std::int64_t max_grid_height = 65535;

// Every map counts columns in units of 8 bytes, which allows the widest boxes.
void encode(const ir::TensorMap& map, const BoundLaunch& launch, EncodedMap& encoded) {
  constexpr int uint64_elements = 4;                      // CUtensorMapDataType
  constexpr int promote_128 = 2;                          // CUtensorMapL2promotion
  const int swizzle = std::bit_width(map.swizzle / 32U);  // CUtensorMapSwizzle: none, 32, 64, 128
  const ArrayView& array = launch.array(map.parameter);
  const std::uint64_t row_size = array.shape.back() * size_of(array.dtype);
  std::array<std::uint64_t, 4> extents{row_size / 8, 1, 1, 1};
  std::array<std::uint64_t, 3> strides{row_size, row_size, row_size};
  for (int outer = 1; outer < std::ssize(array.shape); ++outer) {
    extents.at(outer) = array.shape.rbegin()[outer];
    if (extents.at(outer) > 1) strides.at(outer - 1) = array.strides.rbegin()[outer] * size_of(array.dtype);
  }
  const std::uint64_t rows = map.axes == 2 ? std::min<std::uint64_t>(map.box_rows, extents[1]) : map.box_rows;
  const std::array<unsigned, 4> box{map.box_size / 8U, static_cast<unsigned>(rows), 1, 1};
  const std::array<unsigned, 4> steps{1, 1, 1, 1};
  driver().encode_map(&encoded, uint64_elements, map.axes, array.data, extents.data(), strides.data(), box.data(),
                      steps.data(), 0, swizzle, promote_128, 0);
}

// PTX says in a comment which release made it.
std::string origin_of(const std::string& code) {
  const std::size_t at = code.find("Cuda compilation tools");
  return at == std::string::npos
             ? "a cubin"
             : "the code of " + code.substr(at, code.find_first_of(std::string("\n\0", 2), at) - at);
}

}  // namespace

CudaExecutable::CudaExecutable(ir::Kernel lowered, const std::string& code, const Device& device, Handle context)
    : Executable(std::move(lowered), device.facts.memory),
      context_(context),
      facts_(&device.facts),
      overlaps_(device.facts.target.has("sm_90") && kernel().has_dependent_launch_wait) {
  const Entered entered(context_);
  Handle module = nullptr;  // never unloaded: a captured graph may run it at any time
  if (const int status = driver().load_module.unchecked(&module, code.c_str()); status != 0) {
    check(status, text("loading {} into a driver for CUDA {}", origin_of(code), driver_version()));
  }
  driver().module_function(&function_, module, codegen::symbol_of(kernel()).c_str());
  driver().set_function_attribute(function_, max_dynamic_shared, static_cast<int>(shared_size(Occupancy::over_half)));
  if (overlaps_)
    driver().set_function_attribute(function_, shared_carveout, 100);  // kernels that share an SM must agree on it
}

// A multiprocessor has a KiB more than a block may take, and each block needs one for itself. A large cluster must be
// able to double up, as it lies within one group of multiprocessors.
std::int64_t CudaExecutable::shared_size(Occupancy occupancy) const {
  const std::int64_t half = (facts_->target.shared_limit + 1024) / 2 - 1024;
  if (occupancy == Occupancy::any || !overlaps_ || kernel().cluster > 2) return kernel().shared_size;
  return std::max<std::int64_t>(kernel().shared_size, occupancy == Occupancy::over_half ? half + 128 : half / 4 * 3);
}

// It may start before its predecessor ends if all that it touches until then is already in place, or is its alone.
bool CudaExecutable::may_overlap(const BoundLaunch& launch) const {
  return overlaps_ && std::ranges::equal(kernel().parameters, launch.arguments,
                                         [](const ir::Parameter& parameter, const Argument& argument) {
                                           return !parameter.used_early ||
                                                  (argument.settled && (!parameter.written || argument.exclusive));
                                         });
}

CudaExecutable::Parameters CudaExecutable::parameters_of(BoundLaunch& launch) const {
  Parameters parameters{std::vector<EncodedMap>(kernel().tensor_maps.size()), std::vector<void*>(value_count())};
  for (std::size_t i = 0; i < value_count(); ++i) parameters.addresses[i] = &launch.values[i];
  for (std::size_t i = 0; i < parameters.maps.size(); ++i) {
    encode(kernel().tensor_maps[i], launch, parameters.maps[i]);
    parameters.addresses.push_back(&parameters.maps[i]);
  }
  return parameters;
}

KernelNode CudaExecutable::node_for(const BoundLaunch& launch, Parameters& parameters) const {
  const auto [x, y, z] = launch.grid;
  if (std::max(y, z) > max_grid_height) {
    throw value_error("{} has the grid {}, but on CUDA only its first axis may pass {}", kernel().name,
                      bracketed(launch.grid), max_grid_height);
  }
  return {function_,
          {static_cast<unsigned>(x), static_cast<unsigned>(y), static_cast<unsigned>(z)},
          {static_cast<unsigned>(kernel().threads), 1, 1},
          static_cast<unsigned>(shared_size(x * y * z <= facts_->processors ? launch.occupancy : Occupancy::any)),
          parameters.addresses.data()};
}

void CudaExecutable::start(BoundLaunch& launch, Stream stream) const {
  const Entered entered(context_);
  Parameters parameters = parameters_of(launch);
  const KernelNode node = node_for(launch, parameters);
  LaunchAttribute overlap{programmatic_serialization, {1}};
  const LaunchConfig config{node.grid, node.block, node.shared_size, stream, &overlap, may_overlap(launch) ? 1U : 0U};
  driver().launch(&config, function_, node.parameters, nullptr);
}

void CudaExecutable::update(BoundLaunch& launch, Handle instance, Handle node) const {
  const Entered entered(context_);
  Parameters parameters = parameters_of(launch);
  const KernelNode changed = node_for(launch, parameters);
  driver().update_node(instance, node, &changed);
}

}  // namespace bitlathe::cuda
