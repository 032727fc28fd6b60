#include "graph/ports.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t copy_alignment = 256;
constexpr std::int64_t run_alignment = 32;                   // of what a GPU's thread moves at once
constexpr std::int64_t large_array = 64 << 10;               // bytes
constexpr std::int64_t widest_span = std::int64_t{1} << 30;  // in bytes, which a GPU's kernels surely count to

// How many of the last axes are row-major.
std::size_t dense_axes(const ArrayView& view) {
  std::size_t count = 0;
  for (std::int64_t stride = 1; count < view.shape.size(); stride *= view.shape.rbegin()[count++]) {
    if (view.shape.rbegin()[count] > 1 && view.strides.rbegin()[count] != stride) break;
  }
  return count;
}

bool lie_alike(const ArrayView& input, const ArrayView& output) {
  for (std::size_t axis = 0; axis < input.shape.size(); ++axis) {
    if (input.shape[axis] > 1 && input.strides[axis] != output.strides[axis]) return false;
  }
  return input.data == output.data;
}

}  // namespace

bool is_dense(const ArrayView& view) { return dense_axes(view) == view.shape.size() || element_count(view.shape) == 0; }

void copy_in(Device& device, void* place, const ArrayView& array, Stream stream) {
  if (is_dense(array) && array.device != "cpu") return device.queue_copy(place, array.data, bytes_of(array), stream);
  device.upload(place, is_dense(array) ? array.data : dense_copy(on_host(array, stream).view).view.data,
                bytes_of(array), stream);
}

void copy_out(Device& device, const ArrayView& array, const void* place, Stream stream) {
  if (bytes_of(array) == 0) return;
  const Shape outer(array.shape.begin(), array.shape.end() - static_cast<std::ptrdiff_t>(dense_axes(array)));
  const std::int64_t length = bytes_of(array) / element_count(outer);
  for (std::int64_t run = 0; run < element_count(outer); ++run) {
    auto* to = static_cast<std::byte*>(array.data);
    for (std::int64_t axis = std::ssize(outer), rest = run; axis-- > 0; rest /= outer[axis])
      to += rest % outer[axis] * array.strides[axis] * size_of(array.dtype);
    const std::byte* from = static_cast<const std::byte*>(place) + run * length;
    array.device == "cpu" ? device.download(to, from, length, stream) : device.queue_copy(to, from, length, stream);
  }
}

Array new_result(Device& device, DType dtype, const Shape& shape, const RunOptions& options) {
  if (options.home == RunOptions::Home::device && options.allocate) {
    const Buffer memory = options.allocate(dtype, shape);
    return {view_on(device, memory.get(), dtype, shape), memory};
  }
  if (options.home == RunOptions::Home::scratch && device.facts.memory != "cpu")
    return scratch_array(device, dtype, shape, options.stream);
  if (options.pool != nullptr && (options.home == RunOptions::Home::host || device.facts.memory == "cpu"))
    return options.pool->take(dtype, shape);
  return new_array(options.home == RunOptions::Home::host ? device_named("cpu") : device, dtype, shape);
}

Ports::Ports(Device& device, std::span<const Input> inputs, const RunOptions& options, bool may_specialize)
    : device_(&device), inputs_(inputs), options_(&options), may_specialize_(may_specialize) {
  const auto add = [&](const ArrayView* array) { ports_.push_back({array, array != nullptr && can_use(*array)}); };
  ports_.reserve(inputs.size() + options.out.size());
  for (const Input& input : inputs) add(std::get_if<ArrayView>(&input));
  for (const std::optional<ArrayView>& out : options.out) add(out ? &*out : nullptr);
}

// Other strides need other kernels. Those pay for a caller who passes `out`, and so is likely to keep the strides, and
// for a large array on a GPU, which would otherwise go by way of the host.
bool Ports::can_use(const ArrayView& array) const {
  const std::int64_t alignment = device_->is_host() ? size_of(array.dtype) : run_alignment;
  if (array.device != device_->facts.memory || !device_->reaches(array.data) ||
      std::bit_cast<std::intptr_t>(array.data) % alignment != 0)
    return false;
  if (is_dense(array)) return true;
  const bool is_large =
      may_specialize_ && !device_->is_host() && bytes_of(array) >= large_array && extent_of(array).end < widest_span;
  return (is_large || (!options_->out.empty() && dense_axes(array) > 0)) && std::ranges::min(array.strides) >= 0;
}

std::vector<Shape> Ports::pitches() const {
  const auto has_pitches = [](const Port& port) { return port.is_in_place && !is_dense(*port.array); };
  std::vector<Shape> all(options_->out.empty() && std::ranges::none_of(ports_, has_pitches) ? 0 : ports_.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    const ArrayView* array = ports_[i].array;
    if (!has_pitches(ports_[i])) continue;
    for (std::size_t axis = 0; axis < array->shape.size(); ++axis)
      all[i].push_back(array->shape[axis] > 1 ? array->strides[axis] : 0);
  }
  return all;
}

// The outputs lie apart, so only those just before the input's end can reach into it.
bool Ports::is_overwritten(std::size_t input) const {
  const ArrayView& array = *ports_[input].array;
  const auto* start = static_cast<const std::byte*>(array.data);
  for (auto next = std::reverse_iterator(given_outputs_.lower_bound(start + extent_of(array).end));
       next != given_outputs_.rend(); ++next) {
    const auto [other, number] = *next;
    const Port& port = ports_[inputs_.size() + number];
    if (other + port.span <= start) break;
    if (plan_->outputs[number].extends != input || !lie_alike(array, *port.array)) return true;
  }
  return false;
}

void Ports::add_result(std::size_t number) {
  const PortLayout& layout = plan_->outputs[number];
  const Shape shape = values_at(layout.shape, point_);
  Port& port = ports_[inputs_.size() + number];
  port.span = layout.span.at(point_);
  if (port.array == nullptr) {
    port.array = &results_.emplace_back(new_result(*device_, layout.dtype, shape, *options_)).view;
    port.is_in_place = can_use(*port.array);
  } else if (port.array->dtype != layout.dtype || port.array->shape != shape) {
    throw value_error("the output '{}' is {} {}, but its array in out is {} {}", options_->out_names[number],
                      name_of(layout.dtype), bracketed(shape), name_of(port.array->dtype),
                      bracketed(port.array->shape));
  } else {
    results_.push_back({*port.array, nullptr});
    if (port.is_in_place && port.span > 0) given_outputs_[static_cast<std::byte*>(port.array->data)] = number;
  }
}

std::int64_t Ports::lay_out(const Plan& plan, const Point& point) {
  std::tie(plan_, point_) = std::pair(&plan, point);
  ports_.resize(plan.arena());
  const std::size_t count = plan.outputs.size() - (plan.checked.empty() ? 0 : 1);
  results_.reserve(count);  // the ports point at them
  for (std::size_t i = 0; i < count; ++i) add_result(i);
  std::int64_t size = plan.arena_size;
  for (std::size_t i = 0; i < ports_.size(); ++i) {
    const bool is_input = i < inputs_.size();
    const Size& span = is_input ? plan.inputs[i].span : plan.outputs[i - inputs_.size()].span;
    if (span.at(point) == 0 || (ports_[i].is_in_place && !(is_input && is_overwritten(i)))) continue;
    ports_[i].copy = round_up(size, copy_alignment);
    size = *ports_[i].copy + span.most();
  }
  return size;
}

Binding Ports::bind(std::byte* memory) {
  Binding binding{point_, {}};
  for (std::size_t i = 0; i < ports_.size(); ++i) {
    const Port& port = ports_[i];
    const bool is_input = i < inputs_.size();
    const std::int64_t span = (is_input ? plan_->inputs[i] : plan_->outputs[i - inputs_.size()]).span.at(point_);
    std::byte* base = binding.bases.emplace_back(port.copy  ? memory + *port.copy
                                                 : span > 0 ? static_cast<std::byte*>(port.array->data)
                                                            : nullptr);
    if (is_input && port.array == nullptr) binding.weights.emplace(i, std::get<Weight>(inputs_[i]));
    if (!is_input || !port.copy) continue;
    port.is_in_place ? device_->queue_copy(base, port.array->data, span, options_->stream)
                     : copy_in(*device_, base, *port.array, options_->stream);
  }
  binding.bases.push_back(memory);
  return binding;
}

std::vector<Array> Ports::finish(const Binding& binding) {
  for (std::size_t i = 0; i < results_.size(); ++i) {
    const std::size_t number = inputs_.size() + i;
    if (ports_[number].copy) copy_out(*device_, results_[i].view, binding.bases[number], options_->stream);
  }
  return std::move(results_);
}

}  // namespace bitlathe::graph
