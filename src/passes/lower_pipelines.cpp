// Copies that run ahead of their loop. Either all threads start those of a later turn at the top of each turn; or a
// feeder runs the kernel's loops with nothing in them but those copies.
#include <algorithm>

#include "passes/tile_lowering.hpp"

namespace bitlathe::passes {

using ir::Op;
using ir::OpCode;
using ir::Value;
using lang::Object;
using lang::Objects;
using lang::whole;

namespace {

constexpr int copy_engine_axes = 4;

std::vector<const Op*> staged_copies(const ir::Kernel& kernel, const Op& loop, bool fed) {
  std::vector<const Op*> copies;
  for (const Op& op : loop.regions[0].ops) {
    if (staged_by(kernel, op) != nullptr && staged_by(kernel, op)->fed == fed) copies.push_back(&op);
  }
  return copies;
}

Value tile_of(const Op* copy) { return copy->operands[ir::copy_target]; }

}  // namespace

void TileLowering::specialize() {
  const std::vector<Op>& ops = kernel_->body.ops;
  const auto rest = std::ranges::find_if(ops, [](const Op& op) { return op.code != OpCode::allocate; });
  std::for_each(ops.begin(), rest, [&](const Op& op) { rewriter_.emit(op); });
  std::set<const Op*> fed;
  walk(kernel_->body, [&](const Op& op) {
    const ir::Tile* tile = staged_by(*kernel_, op);
    if (tile == nullptr || !tile->fed) return;
    e_.builder.where = op.where;
    rings_[tile_of(&op)] = e_.call_library("pipeline", "Ring", {whole(tile->stages)});
    fed.merge(*uses_.slice(op, nullptr));
    fed.insert(&op);
  });
  const auto role = [&](const std::set<const Op*>& only) {
    return callback([&, only](const Objects&) {
      for_feeders_ = only;
      ir::Region part =
          e_.builder.region([&] { std::for_each(rest, ops.end(), [&](const Op& op) { rewriter_.emit(op); }); });
      walk(part, [&](Op& op) {
        if (op.code == OpCode::barrier) op.number = kernel_->threads;
        if (op.code == OpCode::for_loop && !only.empty()) op.unrolling = ir::Unrolling::never;
      });
      for (Op& op : part.ops) e_.builder.emit(std::move(op));
      return Object{};
    });
  };
  const bool lends_registers = kernel_->resident <= 1 && kernel_->threads > 128;
  kernel_->threads += static_cast<int>(
      e_.constant_integer(e_.call_library("pipeline", "split", {role(fed), role({}), {lends_registers}})));
  if (lends_registers) kernel_->resident = 1;
}

void TileLowering::feed(const Op& copy) {
  const Object& ring = rings_.at(tile_of(&copy));
  slots_[tile_of(&copy)] = method(ring, "slot");
  const Object tile = tile_object(tile_of(&copy));
  const Value handle = e_.builder.fresh({DType::uint8, 1, ir::Space::global}, "map");
  const int span = kernel_->tile(tile_of(&copy)).span;
  kernel_->tensor_maps.push_back(
      {handle, *uses_.parameter_of(copy.operands[ir::copy_source]),
       static_cast<int>(e_.constant_integer(e_.call_library("pipeline", "box_rows", {tile}))), span, span,
       copy_engine_axes});
  method(ring, "fill", {side_of(copy, ir::copy_source), tile, lang::share(lang::Place{handle})});
}

void TileLowering::start_copies(const Op& loop, const Objects& turn_and_slot) {
  const ir::Region& body = loop.regions[0];
  rewriter_.rename(body.arguments[0], e_.convert(turn_and_slot[0], kernel_->type(body.arguments[0])));
  for (const Op* copy : staged_copies(*kernel_, loop, false)) {
    const std::set<const Op*> slice = *uses_.slice(*copy, &loop);
    for (const Op* op : slice) rewriter_.emit(*op);  // they lie in one array, so this is their order
    e_.builder.where = copy->where;
    slots_[tile_of(copy)] = turn_and_slot[1];
    e_.call_library(
        "copy", "start_copy",
        {side_of(*copy, ir::copy_source), tile_object(tile_of(copy)), spread_object(kernel_->tiles[copy->number])});
  }
}

// The loop's one product may go on into the next turn, if it alone uses its sums and the two tiles that are fed to it.
const Op* TileLowering::trailing_product(const Op& loop) const {
  std::vector<const Op*> products;
  walk(loop.regions[0], [&](const Op& op) {
    if (op.code == OpCode::gemm) products.push_back(&op);
  });
  if (products.size() != 1 || products[0]->text != "wgmma" || uses_.parent(*products[0]) != &loop) return nullptr;
  const auto users_inside = [&](int operand) {
    return std::ranges::count_if(uses_.users(products[0]->operands[operand]),
                                 [&](const Op* user) { return uses_.child_of(&loop, *user) != nullptr; });
  };
  const auto is_fed = [&](int operand) {
    return kernel_->tile(products[0]->operands[operand]).fed && users_inside(operand) == 2 &&
           std::ranges::count(staged_copies(*kernel_, loop, true), products[0]->operands[operand], tile_of) == 1;
  };
  const bool outlives = uses_.child_of(&loop, *uses_.definition(products[0]->operands[ir::gemm_sums])) == nullptr;
  return is_fed(ir::gemm_a) && is_fed(ir::gemm_b) && users_inside(ir::gemm_sums) == 1 && outlives ? products[0]
                                                                                                  : nullptr;
}

// A fed tile is waited for before its first use, and given back after its last.
void TileLowering::turn(const Op& loop, Value counter, const Op* trailing) {
  std::multimap<const Op*, Value> firsts;
  std::multimap<const Op*, Value> lasts;
  for (const Op* copy : staged_copies(*kernel_, loop, true)) {
    const std::vector<const Op*>& users = uses_.users(tile_of(copy));
    firsts.emplace(uses_.child_of(&loop, *users[users.size() > 1 ? 1 : 0]), tile_of(copy));
    lasts.emplace(uses_.child_of(&loop, *users.back()), tile_of(copy));
  }
  rewriter_.rename(loop.regions[0].arguments[0], counter);
  for (const Op& op : loop.regions[0].ops) {
    e_.builder.where = op.where;
    for (auto [next, end] = firsts.equal_range(&op); next != end; ++next)
      slots_[next->second] = method(rings_.at(next->second), "take");
    if (&op == trailing) {
      gemm(op, true);
    } else if (staged_by(*kernel_, op) == nullptr) {
      rewriter_.emit(op);
    }
    for (auto [next, end] = lasts.equal_range(&op); next != end; ++next) {
      const bool was_loaded = std::ranges::any_of(uses_.users(next->second), [&](const Op* user) {
        return user->text != "wgmma" && staged_by(*kernel_, *user) != &kernel_->tile(next->second);
      });
      &op == trailing ? method(rings_.at(next->second), "give_back_previous")
                      : method(rings_.at(next->second), "give_back", {{was_loaded}});
    }
  }
}

void TileLowering::pipelined_loop(const Op& loop) {
  const Op* trailing = trailing_product(loop);
  const std::vector<const Op*> started_here = staged_copies(*kernel_, loop, false);
  const Object start = callback([&](const Objects& turn_and_slot) {
    start_copies(loop, turn_and_slot);
    return Object{};
  });
  const Object body = callback([&](const Objects& turn_and_slot) {
    for (const Op* copy : started_here) slots_[tile_of(copy)] = turn_and_slot[1];
    turn(loop, e_.value_of(turn_and_slot[0]), trailing);
    return Object{};
  });
  e_.call_library("pipeline", "run",
                  {{rewriter_.renamed(loop.operands[0])},
                   {rewriter_.renamed(loop.operands[1])},
                   whole(loop.stages),
                   started_here.empty() ? Object{} : start,
                   body,
                   {has_wgmma_}});
  if (trailing == nullptr) return;
  e_.call_library("gemm", "finish", {tile_object(trailing->operands[ir::gemm_sums])});
  for (const int operand : {ir::gemm_a, ir::gemm_b}) method(rings_.at(trailing->operands[operand]), "give_back_last");
}

}  // namespace bitlathe::passes
