#include "graph/emit/gpu_operands.hpp"

#include <algorithm>

#include "base/support/text.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe::graph {
namespace {

constexpr int chunk_size = 16;  // bytes

struct Copy {
  Tensor* tensor;
  Expr start;
  Expr is_there;  // otherwise the run is zeros
  Runs runs;
  bool k_is_last;
};

// What is not there is not read, so an index that the condition checks needs no clamp.
Expr unclamped(const Expr& offset, const Expr& condition) {
  if (applies(condition, Function::bit_and))
    return unclamped(unclamped(offset, condition->operands[0]), condition->operands[1]);
  if (condition->kind != Kind::inside) return offset;
  const Expr guarded = clamped(condition->operands[0], condition->numbers[0]);
  return rewrite(offset, [&](const Expr& one) -> Expr {
    return same(one, guarded) ? condition->operands[0] : one->kind == Kind::checked ? one : nullptr;
  });
}

std::optional<Copy> copy_along(const GpuOperand& operand, bool k_is_last) {
  const Runs runs(k_is_last ? operand.k : operand.side, chunk_size / size_of(operand.dtype));
  Expr value = runs.cut(operand.value);
  Expr is_there = number(1, DType::boolean);
  for (; value->kind == Kind::select && known_number(value->operands[2]) == 0; value = value->operands[1])
    is_there = is_there & value->operands[0];
  if (value->kind == Kind::cast && operand.dtype == DType::int8) value = Expr(value->operands[0]);
  if (value->kind != Kind::load || value->tensor->storage != operand.dtype || depends_on(is_there, runs.lane()))
    return std::nullopt;
  const Expr start = runs.start(*value->tensor, unclamped(value->operands[0], is_there));
  return start ? std::optional(Copy{value->tensor, start, is_there, runs, k_is_last}) : std::nullopt;
}

std::optional<Copy> copy_for(const GpuOperand& operand) {
  const std::optional<Copy> copy = copy_along(operand, true);
  return copy || !operand.may_transpose ? copy : copy_along(operand, false);
}

}  // namespace

bool GpuOperand::is_copied() const { return copy_for(*this).has_value(); }

std::string GpuOperand::write(KernelText& kernel, const std::string& name) const {
  kernel.modules["O"] = "gpu_operands";
  if (value->kind == Kind::argument) return "None";  // the kernel makes it
  if (const std::optional<Copy> copy = copy_for(*this)) {
    const KernelText::Parameters parameters{{"b", batch},
                                            {"side", copy->k_is_last ? side : copy->runs.run()},
                                            {"k", copy->k_is_last ? copy->runs.run() : k}};
    kernel.define(name, parameters, copy->start);
    kernel.define(name + "_has", parameters, copy->is_there);
    return text("O.Copied({0}, {1}, {1}_has, {2}, {3})", kernel.array(*copy->tensor), name, spelled(copy->k_is_last),
                spelled(value->is_constant));
  }
  const Runs runs(k, chunk_size / size_of(dtype));
  kernel.define_run(name, {{"b", batch}, {"side", side}, {"k", runs.run()}}, runs, {}, value);
  return text("O.Gathered({}, {}, {})", name, runs.width(), spelled(sides_are_neighbours));
}

}  // namespace bitlathe::graph
