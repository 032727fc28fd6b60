#include "compiler/passes/passes.hpp"
#include "compiler/passes/tile_lowering.hpp"

namespace bitlathe::passes {

using ir::Op;
using ir::OpCode;
using ir::Value;
using lang::boxed;
using lang::Object;
using lang::Objects;
using lang::whole;

TileLowering::TileLowering(ir::Kernel& kernel, const Target& target)
    : kernel_(&kernel),
      uses_(kernel),
      e_(kernel, target),
      rewriter_(e_.builder, [this](Rewriter&, const Op& op) { return lower(op); }),
      has_wgmma_(has_wgmma(kernel)) {
  e_.reenter_grid();
}

void TileLowering::run() {
  const bool has_producers = std::ranges::any_of(kernel_->tiles, &ir::Tile::has_producer);
  kernel_->body = e_.builder.region([&] { has_producers ? specialize() : void(rewriter_.emit(kernel_->body, {})); });
}

Object TileLowering::callback(std::function<Object(const Objects&)> run) {
  return boxed(lang::Builtin{
      "", [run = std::move(run)](lang::Elaborator&, lang::Arguments& given) { return run(given.rest()); }});
}

Object TileLowering::method(const Object& object, const std::string& name, Objects arguments) {
  return e_.call(e_.attribute(object, name), std::move(arguments));
}

Object TileLowering::spread_object(const ir::Tile& tile) {
  Objects axes;
  for (const Spread::Axis& axis : tile.spread->axes()) {
    Objects digits;
    for (const auto& [count, place] : axis) digits.push_back(e_.integers({count, place}));
    axes.push_back(e_.tuple(digits));
  }
  return e_.call_library("storage", "Spread", {e_.integers(tile.shape), e_.tuple(axes)});
}

Object TileLowering::tile_object(Value tile) {
  const ir::Tile facts = kernel_->tile(tile);
  const ir::Type type = kernel_->type(tile);
  const bool is_fragment = type.space == ir::Space::fragment;
  Value pointer =
      e_.builder.bitcast(rewriter_.renamed(uses_.memory_of(tile)), is_fragment ? type.in(ir::Space::local) : type);
  if (facts.stages > 1)
    pointer = e_.builder.offset(
        pointer, e_.value_of(e_.binary("*", slots_.at(tile), whole(stage_size(*kernel_, tile) / type.size()))));
  const Object cells = boxed(lang::Tensor{kernel_->info(tile).name,
                                          pointer,
                                          {whole(is_fragment ? facts.spread->local_count() : facts.count())},
                                          {whole(1)}});
  return is_fragment ? e_.call_library("storage", "Fragment", {cells, spread_object(facts)})
                     : e_.call_library("storage", "Shared", {cells, e_.integers(facts.shape), whole(facts.span)});
}

Value TileLowering::cells_of(const Object& tile) { return e_.attribute(tile, "cells").get<lang::Tensor>()->pointer; }

Object TileLowering::side_of(const Op& copy, ir::CopyOperand side) {
  if (kernel_->is_tile(copy.operands[side])) return tile_object(copy.operands[side]);
  Objects axes;
  for (std::size_t first = ir::copy_window; first < copy.operands.size(); first += 3) {
    const auto number = [&](std::size_t i) { return Object{rewriter_.renamed(copy.operands[first + i])}; };
    axes.push_back(e_.tuple({number(0), number(1), number(2)}));
  }
  return e_.call_library("storage", "Window",
                         {boxed(lang::Place{rewriter_.renamed(copy.operands[side])}),
                          e_.tuple(axes),
                          e_.integers(kernel_->tiles[copy.number].shape),
                          whole(*e_.builder.known_integer(copy.operands[ir::copy_chunk])),
                          {copy.text != ir::inside}});
}

Value TileLowering::element(const Op& op) {
  const bool is_fragment = kernel_->type(op.operands[0]).space == ir::Space::fragment;
  Objects index;
  for (const Value position : std::span(op.operands).subspan(1)) {
    const bool is_unit = kernel_->tile(op.operands[0]).shape[index.size()] == 1;
    const bool is_local = is_fragment && local_indices_.contains(position);
    index.push_back(is_unit ? whole(0) : is_local ? local_indices_[position] : Object{rewriter_.renamed(position)});
  }
  const Object tile = tile_object(op.operands[0]);
  return e_.builder.offset(cells_of(tile), e_.value_of(method(tile, "offset", {e_.tuple(index)})));
}

void TileLowering::parallel(const Op& op) {
  const ir::Region& body = op.regions[0];
  const Object visit = callback([&](const Objects& indices) {
    std::vector<Value> index;
    for (const Object& position : e_.items_of(indices[1])) {
      local_indices_[body.arguments[index.size()]] = e_.items_of(indices[0])[index.size()];
      index.push_back(e_.value_of(position));
    }
    rewriter_.emit(body, index);
    return Object{};
  });
  const bool once = has(body, [&](const Op& inner) { return must_run_once(*kernel_, inner); });
  method(spread_object(kernel_->tiles[op.number]), once ? "each_once" : "each", {visit});
}

void TileLowering::gemm(const Op& op, bool trails) {
  e_.call_library("gemm", "multiply",
                  {{op.text},
                   tile_object(op.operands[ir::gemm_a]),
                   tile_object(op.operands[ir::gemm_b]),
                   tile_object(op.operands[ir::gemm_accumulator]),
                   {e_.builder.known_integer(op.operands[ir::gemm_transpose_b]) != 0},
                   whole(*e_.builder.known_integer(op.operands[ir::gemm_reading])),
                   {trails},
                   whole(registers_at_hand(*kernel_))});
}

std::optional<Value> TileLowering::lower(const Op& op) {
  const Op& old = rewriter_.original();
  if (!producer_ops_.empty()) {
    if (!producer_ops_.contains(&old)) return std::nullopt;
    if (op.code != OpCode::copy) return rewriter_.keep(op);
    produce(old);
    return std::nullopt;
  }
  if (op.code == OpCode::element) return element(old);
  if (op.result && kernel_->type(*op.result).space == ir::Space::fragment) {
    if (op.code != OpCode::allocate) return std::nullopt;
    const ir::Tile* tile = kernel_->is_tile(*op.result) ? &kernel_->tile(*op.result) : nullptr;
    return e_.builder.allocate(kernel_->type(*op.result).in(ir::Space::local),
                               tile != nullptr && tile->spread ? tile->spread->local_count() : op.number);
  }
  if (op.code == OpCode::parallel) {
    parallel(old);
  } else if (op.code == OpCode::copy) {
    e_.call_library("copy", "copy",
                    {side_of(old, ir::copy_source),
                     side_of(old, ir::copy_target),
                     spread_object(kernel_->tiles[op.number]),
                     {op.operands[ir::copy_fill]},
                     {kernel_->info(op.operands[ir::copy_fill]).constant == 0}});
  } else if (op.code == OpCode::gemm) {
    gemm(old, false);
  } else if (op.code == OpCode::decode) {
    Objects arguments{{op.text}};
    for (const Value tile : old.operands) arguments.push_back(tile_object(tile));
    e_.call_library("decode", "decode_nibbles", arguments);
  } else if (op.code == OpCode::reduce) {
    const Object combine = callback([&](const Objects& pair) {
      return Object{*rewriter_.emit(old.regions[0], std::vector{e_.value_of(pair[0]), e_.value_of(pair[1])})};
    });
    e_.call_library("reduce", "reduce",
                    {tile_object(old.operands[0]), tile_object(old.operands[1]), {op.operands[2]}, combine});
  } else if (op.code == OpCode::per_thread) {
    std::vector<Value> cells;
    for (const Value tile : old.operands) cells.push_back(cells_of(tile_object(tile)));
    rewriter_.emit(old.regions[0], cells);
  } else if (op.code == OpCode::barrier) {
    e_.call_library("pipeline", "barrier", {{has_wgmma_}});
  } else if (op.code == OpCode::for_loop && op.stages > 1) {
    pipelined_loop(old);
  } else {
    return rewriter_.keep(op);
  }
  return std::nullopt;
}

void lower_tiles(ir::Kernel& kernel, const Target& target) { TileLowering(kernel, target).run(); }

}  // namespace bitlathe::passes
