#include "graph/passes/padding.hpp"

#include <algorithm>

namespace bitlathe::graph {

Expr Padded::element(const Exprs& at, const Expr& fill) const {
  Expr is_inside = number(1, DType::boolean);
  Exprs inner;
  for (std::size_t axis = 0; axis < at.size(); ++axis) {
    is_inside = is_inside & inside(at[axis] - whole(before[axis]), source->shape[axis]);
    inner.push_back(clamped(at[axis] - whole(before[axis]), source->shape[axis]));
  }
  return select(is_inside, (*source)(inner), fill);
}

std::optional<Padded> as_padded(const Expr& load, const Expr& guard) {
  if (load->kind != Kind::load) return std::nullopt;
  Padded padded{load->tensor, load->operands, load->tensor->shape, Sizes(load->operands.size())};
  for (Exprs tests{guard}; !tests.empty();) {
    const Expr test = tests.back();
    tests.pop_back();
    if (applies(test, Function::bit_and)) tests = tests + test->operands;
    if (test->kind == Kind::apply ? test->function == Function::bit_and : known_number(test) == 1) continue;
    if (test->kind != Kind::inside) return std::nullopt;
    const auto [position, extent] = std::pair(test->operands[0], test->numbers[0]);
    const auto found = std::ranges::find_if(padded.index, std::bind_front(same, clamped(position, extent)));
    const std::size_t axis = found - padded.index.begin();
    if (found == padded.index.end() || !identical(padded.shape[axis], extent)) return std::nullopt;
    *found = position - whole(position->low);
    std::tie(padded.before[axis], padded.shape[axis]) = std::pair(-position->low, position->high - position->low + 1);
  }
  return padded;
}

std::pair<Expr, Expr> unguarded(Expr operand) {
  Expr guard = number(1, DType::boolean);
  for (; operand->kind == Kind::select && known_number(operand->operands[2]) == 0; operand = Expr(operand->operands[1]))
    guard = guard & operand->operands[0];
  return {operand, guard};
}

}  // namespace bitlathe::graph
