#include "compiler/codegen/group_printer.hpp"

#include <algorithm>

#include "base/support/text.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::codegen {

using ir::OpCode;

namespace {

bool has_barrier(const ir::Op& loop) {
  return std::ranges::any_of(loop.regions, [](const ir::Region& region) {
    return passes::has(region, [](const ir::Op& op) { return op.code == OpCode::barrier; });
  });
}

}  // namespace

GroupPrinter::GroupPrinter(const ir::Kernel& kernel, const Dialect& dialect) : CPrinter(kernel, dialect) {
  walk(kernel.body, [&](const ir::Op& op) {
    may_fail_ |= op.code == OpCode::assertion;
    stops_together_ |= op.code == OpCode::while_loop && has_barrier(op);
    const bool is_fixed = op.code == OpCode::offset
                              ? fixed_.contains(op.operands[0]) && kernel.info(op.operands[1]).constant
                              : op.code == OpCode::allocate && kernel.type(*op.result).space == ir::Space::local;
    if (is_fixed) fixed_.insert(*op.result);
  });
}

std::string GroupPrinter::block() { return (may_fail_ ? "  bool sound = true;\n" : "") + statements(kernel().body); }

std::int64_t GroupPrinter::shared_bytes() const {
  return kernel().shared_size + (may_fail_ && stops_together_ ? std::int64_t{sizeof(int)} : 0);
}

bool GroupPrinter::is_for_a_warp(const ir::Op& op) const {
  return op.code == OpCode::shuffle || op.code == OpCode::sync_warp ||
         (op.code == OpCode::call && (kernel().callee(op).whole_warp || !kernel().callee(op).forms[0].is_expression));
}

bool GroupPrinter::meets_others(const ir::Op& loop) const {
  return has_barrier(loop) || (loop.code == OpCode::for_loop &&
                               passes::has(loop.regions[0], [&](const ir::Op& op) { return is_for_a_warp(op); }));
}

// A counted loop in which threads meet runs to its end. A `while` with a barrier might never end, so all leave it
// together.
std::string GroupPrinter::turn_start(const ir::Op& loop, std::string_view margin) {
  if (!may_fail_ || loop.unrolling == ir::Unrolling::full) return {};
  if (!meets_others(loop)) return text("{}  if (!sound) break;\n", margin);
  if (loop.code == OpCode::for_loop) return {};
  const std::string stops =
      text("*({})(shared + {})", type_name({DType::int32, 1, ir::Space::shared}), kernel().shared_size);
  return text("{0}  {1};\n{0}  if ({2} == 0) {3} = *failure;\n{0}  {1};\n{0}  if ({3}) return;\n", margin,
              intrinsic({OpCode::barrier}), intrinsic({OpCode::thread_index}), stops);
}

std::string GroupPrinter::guarded(const ir::Op& op, const std::string& access) {
  if (!may_fail_ || fixed_.contains(op.operands[0])) return access;
  return op.result ? text("sound ? {} : ({})0", access, type_name(kernel().type(*op.result))) : "if (sound) " + access;
}

std::string GroupPrinter::special(const ir::Op& op) {
  switch (op.code) {
    case OpCode::allocate: return text("({})(shared + {})", type_name(kernel().type(*op.result)), shared_offset(op));
    case OpCode::load: return guarded(op, pointee(op.operands[0]));
    case OpCode::store: return guarded(op, text("{} = {}", pointee(op.operands[0]), whole(op.operands[1])));
    case OpCode::atomic: return guarded(op, intrinsic(op));
    case OpCode::assertion:
      return text("if (sound && !{}) sound = false, {}(failure, 0, {})", operand(op.operands[0]), compare_and_swap(),
                  ++assertion_count_);
    default: return intrinsic(op);
  }
}

}  // namespace bitlathe::codegen
