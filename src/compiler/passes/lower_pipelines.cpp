// Copies that run ahead of their loop. Either all threads start a later iteration's copies at the top of each
// iteration, or a producer warp runs the kernel's loops with nothing in them but those copies.
#include <algorithm>

#include "compiler/passes/tile_lowering.hpp"

namespace bitlathe::passes {

using ir::Op;
using ir::OpCode;
using ir::Value;
using lang::Object;
using lang::Objects;
using lang::whole;

namespace {

constexpr int tma_axes = 4;

std::vector<const Op*> staged_copies(const ir::Kernel& kernel, const Op& loop, bool has_producer) {
  std::vector<const Op*> copies;
  for (const Op& op : loop.regions[0].ops) {
    if (staged_by(kernel, op) != nullptr && staged_by(kernel, op)->has_producer == has_producer) copies.push_back(&op);
  }
  return copies;
}

Value tile_of(const Op* copy) { return copy->operands[ir::copy_target]; }

}  // namespace

void TileLowering::specialize() {
  const std::vector<Op>& ops = kernel_->body.ops;
  const auto rest = std::ranges::find_if(ops, [](const Op& op) { return op.code != OpCode::allocate; });
  std::for_each(ops.begin(), rest, [&](const Op& op) { rewriter_.emit(op); });
  std::set<const Op*> has_producer;
  walk(kernel_->body, [&](const Op& op) {
    const ir::Tile* tile = staged_by(*kernel_, op);
    if (tile == nullptr || !tile->has_producer) return;
    e_.builder.where = op.where;
    rings_[tile_of(&op)] = e_.call_library("pipeline", "ring_for_tile", {whole(tile->stages)});
    has_producer.merge(*uses_.slice(op, nullptr));
    has_producer.insert(&op);
  });
  for (const Op& op : ops) {
    if (waits_for_predecessor(*kernel_, op)) rewriter_.emit(op);
  }
  const auto role = [&](const std::set<const Op*>& only) {
    return callback([&, only](const Objects&) {
      producer_ops_ = only;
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
  const bool uses_setmaxnreg = kernel_->resident <= 1 && kernel_->threads > 128;
  kernel_->threads += static_cast<int>(
      e_.constant_integer(e_.call_library("pipeline", "split", {role(has_producer), role({}), {uses_setmaxnreg}})));
  if (uses_setmaxnreg) kernel_->resident = 1;
}

void TileLowering::produce(const Op& copy) {
  const Object& ring = rings_.at(tile_of(&copy));
  slots_[tile_of(&copy)] = method(ring, "slot");
  const Object tile = tile_object(tile_of(&copy));
  const Value handle = e_.builder.fresh({DType::uint8, 1, ir::Space::global}, "map");
  const Objects box = e_.items_of(e_.call_library("pipeline", "box_of", {tile}));
  kernel_->tensor_maps.push_back(
      {handle, *uses_.parameter_of(copy.operands[ir::copy_source]), static_cast<int>(e_.constant_integer(box[0])),
       static_cast<int>(e_.constant_integer(box[1])), kernel_->tile(tile_of(&copy)).span, tma_axes});
  e_.call_library("pipeline", "fill", {ring, side_of(copy, ir::copy_source), tile, lang::boxed(lang::Place{handle})});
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

// Nothing else may use the trailing product's tiles while it runs.
TileLowering::Overlap TileLowering::overlap_in(const Op& loop) const {
  std::vector<const Op*> products;
  walk(loop.regions[0], [&](const Op& op) {
    if (op.code == OpCode::gemm) products.push_back(&op);
  });
  const auto is_plain = [&](const Op* product) { return product->text == "wgmma" && uses_.parent(*product) == &loop; };
  if (products.empty() || !std::ranges::all_of(products, is_plain)) return {};
  const Overlap overlap{products.front(), products.back()};
  const auto is_left_alone = [&](Value tile) {
    return std::ranges::all_of(uses_.users(tile), [&](const Op* user) {
      const Op* step = uses_.child_of(&loop, *user);
      return step == nullptr || step == overlap.trailing || (step > overlap.first && step < overlap.trailing) ||
             staged_by(*kernel_, *step) != nullptr;
    });
  };
  const auto is_fragment = [&](Value tile) { return kernel_->type(tile).space == ir::Space::fragment; };
  if (is_fragment(overlap.first->operands[ir::gemm_a])) return {};  // it would be set while the last is in flight
  const auto suits = [&](Value tile) {
    const bool has_producers = std::ranges::count(staged_copies(*kernel_, loop, true), tile, tile_of) == 1;
    return is_left_alone(tile) && (has_producers || is_fragment(tile));
  };
  const std::vector<Value>& tiles = overlap.trailing->operands;
  const bool outlives = uses_.child_of(&loop, *uses_.definition(tiles[ir::gemm_accumulator])) == nullptr;
  return outlives && is_left_alone(tiles[ir::gemm_accumulator]) && suits(tiles[ir::gemm_a]) && suits(tiles[ir::gemm_b])
             ? overlap
             : Overlap{};
}

void TileLowering::finish_trailing(const Op& product) {
  e_.call_library("gemm", "finish", {tile_object(product.operands[ir::gemm_accumulator])});
  for (const int operand : {ir::gemm_a, ir::gemm_b}) {
    if (rings_.contains(product.operands[operand])) method(rings_.at(product.operands[operand]), "give_back_last");
  }
}

// A tile with a producer warp is waited for before its first use, and given back after its last.
void TileLowering::turn(const Op& loop, Value counter, const Overlap& overlap) {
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
    if (&op == overlap.trailing) {
      gemm(op, true);
      if (&op == overlap.first) e_.call_library("gemm", "finish_previous", {});
    } else if (staged_by(*kernel_, op) == nullptr) {
      rewriter_.emit(op);
      if (&op == overlap.first) finish_trailing(*overlap.trailing);
    }
    bool is_fenced = false;
    for (auto [next, end] = lasts.equal_range(&op); next != end; ++next) {
      const bool was_loaded = std::ranges::any_of(uses_.users(next->second), [&](const Op* user) {
        return user->text != "wgmma" && staged_by(*kernel_, *user) != &kernel_->tile(next->second);
      });
      &op == overlap.trailing ? method(rings_.at(next->second), "give_back_previous")
                              : method(rings_.at(next->second), "give_back", {{was_loaded && !is_fenced}});
      is_fenced |= was_loaded && &op != overlap.trailing;
    }
  }
}

void TileLowering::pipelined_loop(const Op& loop) {
  const Overlap overlap = overlap_in(loop);
  const std::vector<const Op*> started_here = staged_copies(*kernel_, loop, false);
  const Object start = callback([&](const Objects& turn_and_slot) {
    start_copies(loop, turn_and_slot);
    return Object{};
  });
  const Object body = callback([&](const Objects& turn_and_slot) {
    for (const Op* copy : started_here) slots_[tile_of(copy)] = turn_and_slot[1];
    turn(loop, e_.value_of(turn_and_slot[0]), overlap);
    return Object{};
  });
  const Object finish = callback([&](const Objects&) {
    finish_trailing(*overlap.trailing);
    return Object{};
  });
  e_.call_library("pipeline", "run",
                  {{rewriter_.renamed(loop.operands[0])},
                   {rewriter_.renamed(loop.operands[1])},
                   whole(loop.stages),
                   started_here.empty() ? Object{} : start,
                   body,
                   overlap.trailing != nullptr ? finish : Object{},
                   {has_wgmma_}});
}

}  // namespace bitlathe::passes
