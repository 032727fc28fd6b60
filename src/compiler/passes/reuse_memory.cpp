#include <algorithm>
#include <iterator>
#include <unordered_map>

#include "base/support/integers.hpp"
#include "compiler/ir/builder.hpp"
#include "compiler/passes/passes.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::passes {
namespace {

using ir::Op;
using ir::OpCode;

// Operations are numbered in the order of the text.
struct Span {
  int first = 0;
  int last = 0;
};

void number(const ir::Region& region, std::unordered_map<const Op*, Span>& spans) {
  for (const Op& op : region.ops) {
    spans[&op].first = static_cast<int>(spans.size());
    for (const ir::Region& inner : op.regions) number(inner, spans);
    spans[&op].last = static_cast<int>(spans.size());
  }
}

struct Life {
  Op* allocation;
  Span span;
};

// A loop that uses a tile from outside it, or fills one ahead of time, keeps it for all its turns. Producer warps
// start at once, and may be a turn of an outer loop ahead.
std::vector<Life> lives_of(ir::Kernel& kernel, ir::Space widest) {
  const Uses uses(kernel);
  std::unordered_map<const Op*, Span> spans;
  number(kernel.body, spans);
  std::vector<Life> lives;
  walk(kernel.body, [&](Op& op) {
    if (!op.result || !kernel.is_tile(*op.result) || kernel.type(*op.result).space > widest) return;
    const ir::Tile& tile = kernel.tile(*op.result);
    if (tile.plain || uses.users(*op.result).empty()) return;
    Span life{tile.has_producer ? 0 : static_cast<int>(spans.size()), 0};
    for (const Op* user : uses.users(*op.result)) {
      const Op* holder = uses.child_of(uses.parent(op), *user);
      if (holder == user && staged_by(kernel, *user) != nullptr) holder = uses.parent(*user);
      for (const Op* outer = holder; tile.has_producer && outer != nullptr; outer = uses.parent(*outer))
        holder = outer->code == OpCode::for_loop ? outer : holder;
      const Span span = spans.at(holder);
      life = {std::min(life.first, span.first), std::max(life.last, span.last)};
    }
    lives.push_back({&op, life});
  });
  std::ranges::stable_sort(lives, {}, [](const Life& life) { return life.span.first; });
  return lives;
}

struct Slot {
  Op allocation;
  std::int64_t size = 0;
  int busy_until = -1;
};

}  // namespace

std::int64_t stage_size(const ir::Kernel& kernel, ir::Value tile) {
  const ir::Tile& facts = kernel.tile(tile);
  return round_up(facts.count() * kernel.type(tile).size(), facts.span > 0       ? swizzle_period
                                                            : facts.has_producer ? 128
                                                                                 : 16);
}

void reuse_memory(ir::Kernel& kernel, const Target& target) {
  const bool is_cpu = target.family == Family::cpu;
  ir::Builder builder(kernel);
  std::vector<Slot> slots;
  for (const auto& [op, life] : lives_of(kernel, is_cpu ? ir::Space::fragment : ir::Space::shared)) {
    const ir::ValueInfo tile = kernel.info(*op->result);
    const std::int64_t size = stage_size(kernel, *op->result) * kernel.tiles[tile.tile].stages;
    const auto misfit = [&, first = life.first](const Slot& slot) {
      const ir::Type type = kernel.type(*slot.allocation.result);
      const bool is_taken = slot.busy_until >= first || (is_cpu && type != tile.type);
      return std::tuple(is_taken, std::max<std::int64_t>(size - slot.size, 0), slot.size);
    };
    auto slot = std::ranges::min_element(slots, {}, misfit);
    if (slot == slots.end() || std::get<0>(misfit(*slot)))
      slot = slots.insert(slots.end(),
                          {{.code = OpCode::allocate, .result = builder.fresh(tile.type), .where = op->where}});
    ir::ValueInfo& memory = kernel.values[slot->allocation.result->id];
    if (!is_cpu && !tile.name.empty() && memory.name != tile.name)
      memory.name += (memory.name.empty() ? "" : "_or_") + tile.name;
    const bool is_swizzled = kernel.tiles[tile.tile].span > 0 || (slot->size > 0 && slot->size % swizzle_period == 0);
    slot->size = round_up(std::max(slot->size, size), is_swizzled ? swizzle_period : 16);
    slot->allocation.number = slot->size / memory.type.size();
    slot->busy_until = life.last;
    *op = {.code = OpCode::bitcast, .operands = {*slot->allocation.result}, .result = op->result, .where = op->where};
  }
  std::vector<Op> first;
  for (Slot& slot : slots) first.push_back(std::move(slot.allocation));
  kernel.body.ops.insert(kernel.body.ops.begin(), first.begin(), first.end());
}

}  // namespace bitlathe::passes
