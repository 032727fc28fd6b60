#include "runtime/launch.hpp"

#include <bit>

#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"

namespace bitlathe {
namespace {

// An array of the workspace has this for its device, and for its address an offset past `unplaced`.
constexpr std::string_view in_workspace = "workspace";
constexpr std::int64_t unplaced = 256;  // and the alignment of each

}  // namespace

const Executable& LazyKernel::on(Device& device) const {
  if (loaded_ == nullptr) loaded_ = &device.executable(request);
  return *loaded_;
}

ArrayView LaunchList::workspace(DType dtype, Shape shape) {
  Shape strides = row_major_strides(shape);
  ArrayView array{std::bit_cast<void*>(unplaced + workspace_size), dtype, std::move(shape), std::move(strides),
                  std::string(in_workspace)};
  workspace_size += round_up(bytes_of(array), unplaced);
  return array;
}

void LaunchList::append(LaunchList other) {
  std::ranges::move(other.launches, std::back_inserter(launches));
  std::ranges::move(other.owners, std::back_inserter(owners));
  workspace_size = std::max(workspace_size, other.workspace_size);
}

// The last is over half.
void LaunchList::alternate_occupancy() {
  for (std::size_t i = 0; i < launches.size(); ++i)
    launches[i].occupancy = (launches.size() - i) % 2 == 1 ? Occupancy::over_half : Occupancy::under_half;
}

bool LaunchList::needs_host() const {
  return std::ranges::any_of(launches,
                             [](const Launch& launch) { return std::holds_alternative<HostFunction>(launch.callee); });
}

Kernels LaunchList::kernels() const {
  Kernels all;
  for (const Launch& launch : launches) {
    if (const auto* kernel = std::get_if<0>(&launch.callee)) all.insert(*kernel);
  }
  return all;
}

void load_all(Device& device, const Kernels& kernels) {
  std::map<std::string, const LazyKernel*> by_key;
  for (const auto& kernel : kernels) by_key.emplace(kernel->request.key(), kernel.get());
  const std::vector<std::pair<std::string, const LazyKernel*>> distinct(by_key.begin(), by_key.end());
  cpu::parallel_for(std::ssize(distinct), [&](std::int64_t i) { distinct[i].second->on(device); });
}

BoundList::BoundList(Device& device, LaunchList list, Buffer workspace)
    : device_(&device), workspace_(std::move(workspace)), owners_(std::move(list.owners)) {
  steps_.reserve(list.launches.size());
  for (Launch& launch : list.launches) add(std::move(launch));
  if (workspace_) place(workspace_.get());
  if (!workspace_) scratch_size_ = list.workspace_size;
}

void BoundList::add(Launch launch) {
  Step step;
  for (std::size_t i = 0; i < launch.arguments.size(); ++i) {
    auto* array = std::get_if<ArrayView>(&launch.arguments[i].value);
    if (array == nullptr || array->device != in_workspace) continue;
    array->device = device_->facts.memory;
    step.offsets.emplace_back(i, std::bit_cast<std::int64_t>(array->data) - unplaced);
  }
  if (auto* function = std::get_if<HostFunction>(&launch.callee)) {
    step.on_host = std::move(*function);
    for (Argument& argument : launch.arguments) step.arrays.push_back(std::get<ArrayView>(std::move(argument.value)));
  } else {
    std::optional<BoundLaunch> bound = std::get<0>(launch.callee)->on(*device_).bind(std::move(launch.arguments));
    if (!bound) return;
    step.bound = std::move(*bound);
    step.bound.occupancy = launch.occupancy;
  }
  steps_.push_back(std::move(step));
}

void BoundList::place(void* workspace) {
  for (Step& step : steps_) {
    for (const auto& [argument, offset] : step.offsets) {
      void* address = static_cast<std::byte*>(workspace) + offset;
      if (step.on_host) step.arrays[argument].data = address;
      if (!step.on_host) step.bound.executable->move_array(step.bound, argument, address);
    }
  }
}

void BoundList::operator()(Stream stream) {
  const Buffer scratch = scratch_size_ > 0 ? device_->scratch(scratch_size_, stream) : nullptr;
  if (scratch) place(scratch.get());
  for (Step& step : steps_)
    step.on_host ? step.on_host(step.arrays, stream) : step.bound.executable->start(step.bound, stream);
}

bool BoundList::is_fixed() const {
  return scratch_size_ == 0 && std::ranges::none_of(steps_, [](const Step& step) { return bool{step.on_host}; });
}

Work bound_to(Device& device, LaunchList list, Buffer workspace) {
  return BoundList(device, std::move(list), std::move(workspace));
}

}  // namespace bitlathe
