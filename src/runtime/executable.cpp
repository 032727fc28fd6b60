#include "runtime/executable.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "compiler/ir/print.hpp"

namespace bitlathe {
namespace {

using ir::OpCode;

ir::Bits scalar_bits(const ir::Parameter& parameter, const Argument& argument) {
  const auto* integer = std::get_if<std::int64_t>(&argument.value);
  const auto* real = std::get_if<double>(&argument.value);
  if (integer != nullptr && !ir::fits(parameter.dtype, *integer)) {
    throw value_error("{} is {}, which does not fit in {}", parameter.name, *integer, name_of(parameter.dtype));
  }
  if (integer != nullptr) return ir::bits_of_integer(parameter.dtype, *integer);
  if (real != nullptr && is_float(parameter.dtype)) return ir::bits_of_float(parameter.dtype, *real);
  throw type_error("{} must be a number of type {}", parameter.name, name_of(parameter.dtype));
}

void check_mappable(const std::string& name, const ArrayView& array) {
  const std::int64_t size = size_of(array.dtype);
  const bool rows_fit =
      array.shape[0] == 1 || (array.strides[0] >= array.shape[1] && array.strides[0] * size % 16 == 0);
  if (std::ranges::min(array.shape) > 0 && rows_fit && array.shape[1] * size % 16 == 0 &&
      reinterpret_cast<std::uintptr_t>(array.data) % 16 == 0)
    return;
  throw value_error(
      "a tensor map needs separate rows of whole, aligned 16-byte chunks, but {} has shape {} and strides {}, at {}",
      name, bracketed(array.shape), bracketed(array.strides), array.data);
}

ir::LaneFunction function_of(const ir::Kernel& kernel, const ir::Op& op) {
  if (!op.result) return nullptr;
  const ir::Type to = kernel.type(*op.result);
  if (to.lanes > 1 || op.code > OpCode::bitcast)
    throw compile_error(op.where, "a grid's size and a launch's checks can only use scalars");
  const DType from = kernel.type(op.operands[0]).dtype;
  if (op.code == OpCode::cast) return ir::cast_function(from, to.dtype);
  return is_binary(op.code) ? ir::binary_function(op.code, from) : nullptr;
}

}  // namespace

Executable::Executable(ir::Kernel kernel, std::string memory) : kernel_(std::move(kernel)), memory_(std::move(memory)) {
  std::map<ir::Value, int> slots;
  const auto slot = [&](ir::Value value) {
    const auto [entry, is_new] = slots.try_emplace(value, std::ssize(slots));
    if (is_new) initial_values_.push_back(kernel_.info(value).constant.value_or(0));
    return entry->second;
  };
  for (const ir::Parameter& parameter : kernel_.parameters) std::ranges::for_each(parameter.values, slot);
  value_count_ = slots.size();
  for (const ir::Op& op : kernel_.setup.ops) {
    Step& step = setup_.emplace_back(Step{&op, function_of(kernel_, op), {}});
    std::ranges::transform(op.operands, std::back_inserter(step.slots), slot);
    if (op.result) step.slots.push_back(slot(*op.result));
  }
  std::ranges::transform(kernel_.setup.yields, grid_slots_.begin(), slot);
}

void Executable::bind_argument(const ir::Parameter& parameter, const Argument& argument, ir::Bits*& values) const {
  if (parameter.kind == ir::Parameter::Kind::absent) return;
  if (parameter.kind == ir::Parameter::Kind::scalar) {
    *values++ = scalar_bits(parameter, argument);
    return;
  }
  const std::string& name = parameter.name;
  if (std::holds_alternative<std::monostate>(argument.value)) {
    values = std::fill_n(values, parameter.values.size(), 0);
    return;
  }
  if (argument.array() == nullptr) throw type_error("{} must be an array", name);
  const ArrayView& array = *argument.array();
  if (array.dtype != parameter.dtype)
    throw type_error("{} is {} but must be {}", name, name_of(array.dtype), name_of(parameter.dtype));
  if (std::ssize(array.shape) != parameter.rank) {
    throw value_error("{} has shape {} but must have {} axes", name, bracketed(array.shape), parameter.rank);
  }
  if (array.device != memory_) throw value_error("{} is on {} but must be on {}", name, array.device, memory_);
  if (parameter.kind == ir::Parameter::Kind::dense_tensor && array.strides.back() != 1 && array.shape.back() > 1) {
    throw value_error("{} has strides {}, but its last must be 1", name, bracketed(array.strides));
  }
  if (parameter.aligned && !has_aligned_rows(array)) {
    throw value_error(
        "{0} has shape {1} and strides {2}, but the kernel was compiled for rows of whole, aligned 16-byte chunks; "
        "compile it with {0}.aligned=False",
        name, bracketed(array.shape), bracketed(array.strides));
  }
  *values = reinterpret_cast<std::uintptr_t>(array.data);
  if (memory_ != "cpu" && *values % size_of(array.dtype) != 0) {
    throw value_error("{} starts at {}, which is not aligned to its {} elements", name, array.data,
                      name_of(array.dtype));
  }
  values = std::ranges::copy(array.strides, std::ranges::copy(array.shape, values + 1).out).out;
}

Error Executable::failed(const Step& assertion, const std::vector<ir::Bits>& values) const {
  const std::string quotes =
      ir::message_of(kernel_, *assertion.op, [&](std::size_t i) { return values[assertion.slots[i]]; });
  return {ErrorKind::value,
          assertion.op->where.annotate(text("the arguments of {} fail this check{}", kernel_.name, quotes))};
}

std::optional<BoundLaunch> Executable::bind(std::vector<Argument> arguments) const {
  if (arguments.size() != kernel_.parameters.size()) {
    throw type_error("{} takes {} arguments, not {}", kernel_.name, kernel_.parameters.size(), arguments.size());
  }
  BoundLaunch launch{this, std::move(arguments), {}};
  return rebind(launch) ? std::optional(std::move(launch)) : std::nullopt;
}

bool Executable::rebind(BoundLaunch& launch) const {
  std::vector<ir::Bits>& values = launch.values = initial_values_;
  ir::Bits* next = values.data();
  for (std::size_t i = 0; i < launch.arguments.size(); ++i)
    bind_argument(kernel_.parameters[i], launch.arguments[i], next);
  for (const Step& step : setup_) {
    const std::vector<int>& slots = step.slots;
    const ir::Bits first = values[slots[0]];
    if (step.op->code == OpCode::assertion) {
      if (first == 0) throw failed(step, values);
    } else if (step.op->code == OpCode::select) {
      values[slots[3]] = values[slots[first != 0 ? 1 : 2]];
    } else {
      values[slots.back()] = step.function != nullptr ? ir::compute(step.function, first, values[slots[1]]) : first;
    }
  }
  std::ranges::transform(grid_slots_, launch.grid.begin(),
                         [&](int slot) { return static_cast<std::int64_t>(values[slot]); });
  const auto [x, y, z] = launch.grid;
  if (std::min({x, y, z}) == 0) return false;
  constexpr double most_blocks = std::numeric_limits<std::int32_t>::max();
  if (std::min({x, y, z}) < 0 ||
      static_cast<double>(x) * static_cast<double>(y) * static_cast<double>(z) > most_blocks ||
      x % kernel_.cluster != 0) {
    throw value_error("{} cannot run on the grid {}: it may have up to 2^31 - 1 blocks, in whole clusters of {}",
                      kernel_.name, bracketed(launch.grid), kernel_.cluster);
  }
  for (const ir::TensorMap& map : kernel_.tensor_maps) {
    const ir::Parameter& parameter = kernel_.parameters[map.parameter];
    if (!parameter.aligned) check_mappable(parameter.name, launch.array(map.parameter));
  }
  return true;
}

void Executable::run(std::vector<Argument> arguments, Stream stream) const {
  if (std::optional<BoundLaunch> launch = bind(std::move(arguments))) start(*launch, stream);
}

void Executable::move_array(BoundLaunch& launch, std::size_t parameter, void* address) const {
  std::get<ArrayView>(launch.arguments[parameter].value).data = address;
  std::size_t slot = 0;
  for (const ir::Parameter& earlier : std::span(kernel_.parameters).first(parameter)) slot += earlier.values.size();
  launch.values[slot] = reinterpret_cast<std::uintptr_t>(address);
}

}  // namespace bitlathe
