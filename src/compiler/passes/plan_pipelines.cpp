#include <algorithm>

#include "base/support/environment.hpp"
#include "base/support/text.hpp"
#include "compiler/passes/passes.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::passes {
namespace {

using ir::Op;
using ir::OpCode;
using ir::Value;

constexpr int warpgroup = 128;

// Why a copy must wait for its own turn of the loop, if it must.
std::string_view obstacle(const ir::Kernel& kernel, const Uses& uses, const Op& loop, const Op& copy) {
  const Value source = copy.operands[ir::copy_source];
  const Value target = copy.operands[ir::copy_target];
  if (kernel.type(target).space != ir::Space::shared) return "its target is in registers";
  if (kernel.tile(target).plain) return "its tile is marked swizzled=False, or is indexed outside T.parallel";
  if (kernel.type(source).dtype != kernel.type(target).dtype || kernel.info(copy.operands[ir::copy_fill]).constant != 0)
    return "it casts, or fills with other than 0";
  if (kernel.info(copy.operands[ir::copy_chunk]).constant != 16 / kernel.type(source).size())
    return "its rows may not be whole, aligned 16-byte chunks";
  if (!uses.is_read_only(source)) return "the kernel also writes its source";
  if (!uses.slice(copy, &loop)) return "where it starts depends on earlier turns";
  for (const Op* user : uses.users(target)) {
    const Op* step = uses.child_of(&loop, *user);
    const auto writes = [&](const Op* op) {
      return std::ranges::any_of(uses.touches(*op),
                                 [&](const Touch& touch) { return touch.writes && touch.memory == target; });
    };
    const bool is_written =
        user->code == OpCode::element ? std::ranges::any_of(uses.users(*user->result), writes) : writes(user);
    if (user != &copy && (step == nullptr || step < &copy || is_written))
      return "its tile is written elsewhere, or used outside the rest of the turn";
  }
  return {};
}

// A producer warp pays where the consumers keep `wgmma` busy. It can share only a wait that is certain to come.
bool suits_producer_warp(const ir::Kernel& kernel, const Uses& uses) {
  const auto may_wait = [&](const Op& op) { return waits_for_predecessor(kernel, op) && uses.parent(op) != nullptr; };
  return kernel.may_specialize && has_wgmma(kernel) && kernel.threads <= 4 * warpgroup && !has(kernel.body, may_wait);
}

// As `box_of` in kernels/tiles/pipeline.py cuts it. Each box must start at a multiple of 128 bytes.
bool fits_boxes(const ir::Tile& tile, ir::Type type) {
  const std::int64_t row = tile.shape.back() * type.size();
  return tile.span > 0 ||
         (tile.shape.size() <= 2 && tile.count() / tile.shape.back() <= 256 && (row <= 2048 || row % 128 == 0));
}

// A tensor map has a parameter's own axes.
bool has_axes_in_order(const ir::Kernel& kernel, const Uses& uses, const Op& copy) {
  std::vector<Value> extents;
  for (std::size_t i = ir::copy_window + 1; i < copy.operands.size(); i += 3) extents.push_back(copy.operands[i]);
  const ir::Parameter& parameter = kernel.parameters[*uses.parameter_of(copy.operands[ir::copy_source])];
  return std::ranges::equal(extents, std::span(parameter.values).subspan(1, parameter.rank));
}

}  // namespace

void plan_pipelines(ir::Kernel& kernel, const Target& target) {
  if (target.family != Family::cuda) return;
  const Uses uses(kernel);
  const bool may_have_producer = suits_producer_warp(kernel, uses);
  walk(kernel.body, [&](const Op& op) {
    const Op* loop = uses.parent(op);
    if (op.code != OpCode::copy || kernel.is_tile(op.operands[ir::copy_source]) || loop == nullptr || loop->stages == 1)
      return;
    if (const std::string_view reason = obstacle(kernel, uses, *loop, op); !reason.empty())
      return log(op.where.annotate(text("this copy does not run ahead: {}", reason)));
    ir::Tile& tile = kernel.tile(op.operands[ir::copy_target]);
    const std::size_t rank = (op.operands.size() - ir::copy_window) / 3;
    tile.stages = loop->stages;
    tile.has_producer = may_have_producer && fits_boxes(tile, kernel.type(op.operands[ir::copy_target])) && rank <= 4 &&
                        has_axes_in_order(kernel, uses, op) && uses.slice(op, nullptr);
  });
}

}  // namespace bitlathe::passes
