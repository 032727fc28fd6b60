// A CPU keeps fragments in memory, so each operation on one would be a pass over it. Here a run of operations on one
// shape becomes loops over its rows and their strips:
//
//   a = read(x); b = a * a; s = sum(b)   ->   for strip: a' = read(x); b' = a' * a'; parts += b'; a[strip] = a'
//                                             s = sum(parts)
//
// A strip is so short that the C++ compiler keeps it in registers.
#include <algorithm>
#include <bit>
#include <map>

#include "compiler/lang/elaborator.hpp"
#include "compiler/passes/passes.hpp"
#include "compiler/passes/rewriter.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::passes {
namespace {

using ir::Op;
using ir::OpCode;
using ir::Value;

struct MemoryUse {
  Value memory;
  bool is_elementwise = false;  // a fragment, at the operation's own index
  bool reads = false;
  bool writes = false;
  bool is_global = false;  // a caller's arrays may overlap
};

struct Run {
  std::vector<const Op*> ops;
  std::vector<MemoryUse> accesses;

  // Strips change the order of any two accesses, unless both are elementwise.
  [[nodiscard]] bool admits(const MemoryUse& next) const {
    return std::ranges::none_of(accesses, [&](const MemoryUse& access) {
      return access.memory == next.memory && (access.writes || next.writes) &&
             !(access.is_elementwise && next.is_elementwise);
    });
  }

  [[nodiscard]] bool writes_global() const {
    return std::ranges::any_of(accesses, [](const MemoryUse& access) { return access.is_global && access.writes; });
  }
};

class RunFinder {
 public:
  RunFinder(const ir::Kernel& kernel, const Uses& uses, std::int64_t width)
      : kernel_(&kernel), uses_(&uses), width_(width) {}

  void find(const ir::Region& region) {
    Run run;
    for (const Op& op : region.ops) {
      if (may_go_first(run, op) || join(run, op)) continue;
      finish(run);
      if (is_on_tiles(op.code)) join(run, op);
      for (const ir::Region& inner : op.regions) find(inner);
    }
    finish(run);
  }

  [[nodiscard]] bool is_elementwise(const Op& element, const Op& loop) const {
    if (element.code != OpCode::element || !is_fragment(element.operands[0])) return false;
    const Shape& shape = shape_of(loop);
    if (kernel_->tile(element.operands[0]).shape != shape) return false;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] > 1 && element.operands[1 + axis] != loop.regions[0].arguments[axis]) return false;
    }
    return true;
  }

  std::vector<Run> runs;

 private:
  [[nodiscard]] const Shape& shape_of(const Op& op) const { return kernel_->tiles[op.number].shape; }
  [[nodiscard]] bool is_fragment(Value value) const { return kernel_->type(value).space == ir::Space::fragment; }

  [[nodiscard]] MemoryUse use_of(Value pointer, bool is_elementwise, bool reads, bool writes) const {
    return {uses_->memory_of(pointer), is_elementwise, reads, writes,
            kernel_->type(pointer).space == ir::Space::global};
  }

  // A run is emitted where its last operation stood.
  [[nodiscard]] bool may_go_first(const Run& run, const Op& op) const {
    if (op.code != OpCode::load) return kernel_->is_pure(op) || op.code == OpCode::allocate;
    const MemoryUse use = use_of(op.operands[0], false, true, false);
    return run.admits(use) && !(use.is_global && run.writes_global());
  }

  [[nodiscard]] bool touches_outside(const Op& whole, const Op& op) const {
    return std::ranges::any_of(uses_->touches(op), [&](const Touch& touch) {
      const Op* allocation = uses_->definition(touch.memory);
      return allocation == nullptr || uses_->child_of(&whole, *allocation) == nullptr;
    });
  }

  [[nodiscard]] std::optional<std::vector<MemoryUse>> accesses_in(const Op& loop) const {
    std::vector<MemoryUse> accesses;
    bool suits = true;
    walk(loop.regions[0], [&](const Op& op) {
      suits &= op.code != OpCode::print && op.code != OpCode::assertion;
      if (!touches_outside(loop, op)) return;
      for (const auto& [memory, writes] : uses_->touches(op)) {
        const Op* address = uses_->definition(op.operands[0]);
        const bool elementwise = address != nullptr && is_elementwise(*address, loop);
        accesses.push_back(use_of(memory, elementwise, !writes || uses_->parent(op) != &loop, writes));
        suits &= elementwise || !writes;
      }
    });
    return suits ? std::optional(accesses) : std::nullopt;
  }

  [[nodiscard]] std::optional<std::vector<MemoryUse>> accesses_of(const Op& op) const {
    if (op.code == OpCode::parallel) return accesses_in(op);
    const bool is_copy = op.code == OpCode::copy && op.operands.size() > ir::copy_window;
    if (!is_copy && op.code != OpCode::reduce) return std::nullopt;
    const auto [source, target] = std::pair(op.operands[0], op.operands[1]);
    if (is_copy && !is_fragment(source) && !is_fragment(target)) return std::nullopt;
    if (!is_copy && (kernel_->tile(target).count() * shape_of(op).back() != kernel_->tile(source).count() ||
                     kernel_->tile(target).shape.back() != 1 ||
                     has(op.regions[0], [&](const Op& inner) { return touches_outside(op, inner); })))
      return std::nullopt;
    return std::vector{use_of(source, is_fragment(source), true, false),
                       use_of(target, is_copy && is_fragment(target), false, true)};
  }

  bool join(Run& run, const Op& op) const {
    if (!is_on_tiles(op.code) || shape_of(op).empty() || shape_of(op).back() % width_ != 0) return false;
    if (!run.ops.empty() && shape_of(op) != shape_of(*run.ops[0])) return false;
    const std::optional<std::vector<MemoryUse>> accesses = accesses_of(op);
    Run longer = run;
    for (const MemoryUse& access : accesses.value_or(std::vector<MemoryUse>{})) {
      if (!longer.admits(access)) return false;
      longer.accesses.push_back(access);
    }
    longer.ops.push_back(&op);
    if (accesses) run = std::move(longer);
    return accesses.has_value();
  }

  void finish(Run& run) {
    if (run.ops.size() > 1 && kernel_->tiles[run.ops[0]->number].count() > width_) runs.push_back(run);
    run = {};
  }

  const ir::Kernel* kernel_;
  const Uses* uses_;
  std::int64_t width_;
};

class Fusion {
 public:
  Fusion(ir::Kernel& kernel, const Target& target)
      : kernel_(&kernel),
        uses_(kernel),
        width_(target.vector_size),
        finder_(kernel, uses_, width_),
        e_(kernel, target),
        rewriter_(e_.builder, [this](Rewriter&, const Op& op) { return lower(op); }) {
    e_.reenter_grid();
    finder_.find(kernel.body);
    for (const Run& run : finder_.runs) {
      for (const Op* op : run.ops) run_of_[op] = &run;
    }
  }

  void run() {
    if (!run_of_.empty()) kernel_->body = e_.builder.region([&] { rewriter_.emit(kernel_->body, {}); });
  }

 private:
  using Index = std::vector<Value>;

  std::optional<Value> lower(const Op& op) {
    const Op& old = rewriter_.original();
    if (loop_ != nullptr && finder_.is_elementwise(old, *loop_)) return element(strips_.at(old.operands[0]), {lane_});
    if (op.code == OpCode::allocate && kernel_->is_tile(*op.result))
      return e_.builder.allocate(kernel_->type(*op.result), kernel_->tile(*op.result));
    const auto found = run_of_.find(&old);
    if (found == run_of_.end() || is_unfused_) return rewriter_.keep(op);
    if (&old == found->second->ops.back()) emit_run(*found->second);
    return std::nullopt;
  }

  lang::Object span_of(Value memory) {
    lang::Objects span{lang::boxed(lang::Place{memory})};
    for (const Value number : std::span(kernel_->parameters[*uses_.parameter_of(memory)].values).subspan(1))
      span.push_back({number});
    return e_.tuple(span);
  }

  // Where the caller's arrays overlap, the operations run one after another.
  void emit_run(const Run& run) {
    lang::Objects pairs;
    for (const MemoryUse& store : run.accesses) {
      for (const MemoryUse& other : run.accesses) {
        if (store.is_global && store.writes && other.is_global && other.memory != store.memory)
          pairs.push_back(e_.tuple({span_of(store.memory), span_of(other.memory)}));
      }
    }
    if (pairs.empty()) return emit_rows(run, {});
    Op choice{OpCode::if_else, {e_.value_of(e_.call_library("storage", "are_apart", {e_.tuple(pairs)}))}};
    choice.regions.push_back(e_.builder.region([&] { emit_rows(run, {}); }));
    is_unfused_ = true;
    choice.regions.push_back(e_.builder.region([&] {
      for (const Op* op : run.ops) rewriter_.emit(*op);
    }));
    is_unfused_ = false;
    e_.builder.emit(std::move(choice));
  }

  Value number(std::int64_t value) { return e_.builder.integer(DType::int32, value); }

  Value element(Value tile, Index index) {
    index.insert(index.begin(), tile);
    return e_.builder.emit({OpCode::element, index}, kernel_->type(tile));
  }

  Value new_strip(Value like, std::int64_t width) {
    return e_.builder.allocate(kernel_->type(like), ir::Tile{.shape = {width}, .plain = true});
  }

  void count(Value begin, Value end, const std::function<void(Value)>& body) {
    Op loop{.code = OpCode::for_loop, .operands = {begin, end}, .number = 1, .regions = {{}}};
    loop.regions[0].arguments = {e_.builder.fresh({DType::int32})};
    e_.builder.extend(loop.regions[0], [&] { body(loop.regions[0].arguments[0]); });
    e_.builder.emit(std::move(loop));
  }

  // Sets `lane_`, and gives `body` the index in the whole tile.
  void each_lane(const Index& first, const std::function<void(const Index&)>& body) {
    e_.builder.emit(e_.parallel({width_}, [&](const lang::Objects& lane) {
      lane_ = e_.value_of(lane[0]);
      Index index = first;
      index.back() = e_.builder.binary(OpCode::add, index.back(), lane_);
      body(index);
    }));
  }

  // The copy of the strip that starts at `first`.
  Op moved(const Op& copy, const Index& first) {
    Op op{.code = OpCode::copy, .number = e_.builder.domain({width_})};
    for (const Value operand : copy.operands) op.operands.push_back(rewriter_.renamed(operand));
    for (std::size_t back = 1; back <= std::min(first.size(), (op.operands.size() - ir::copy_window) / 3); ++back) {
      Value& start = op.operands[op.operands.size() - 3 * back];
      start = e_.builder.binary(OpCode::add, start, e_.builder.cast(first[first.size() - back], DType::int64));
    }
    return op;
  }

  Value strips_inside(const Op& copy, Value most) {
    lang::Objects axes;
    for (std::size_t i = ir::copy_window; i < copy.operands.size(); i += 3)
      axes.push_back(e_.tuple({{copy.operands[i]}, {copy.operands[i + 1]}, {copy.operands[i + 2]}}));
    return e_.value_of(e_.call_library("storage", "strips_inside", {e_.tuple(axes), lang::whole(width_), {most}}));
  }

  [[nodiscard]] bool outlives(const Run& run, Value tile) const {
    const Op* around = uses_.parent(*run.ops[0]);
    return uses_.parent(*uses_.definition(tile)) != around ||
           std::ranges::any_of(uses_.users(tile), [&](const Op* user) {
             return std::ranges::count(run.ops, uses_.child_of(around, *user)) == 0;
           });
  }

  void emit_on_strip(const Op& op, const Index& first, bool is_inside) {
    e_.builder.where = op.where;
    if (op.code == OpCode::copy) {
      Op copy = moved(op, first);
      const int side = kernel_->is_tile(op.operands[ir::copy_source]) ? ir::copy_source : ir::copy_target;
      copy.operands[side] = strips_.at(op.operands[side]);
      copy.text = is_inside ? ir::inside : "";
      return e_.builder.emit(std::move(copy));
    }
    each_lane(first, [&](const Index& index) {
      if (op.code == OpCode::parallel) {
        loop_ = &op;
        rewriter_.emit(op.regions[0], index);
        loop_ = nullptr;
        return;
      }
      const Value part = element(parts_.at(&op), {lane_});
      const std::vector pair{e_.builder.load(part), e_.builder.load(element(strips_.at(op.operands[0]), {lane_}))};
      e_.builder.store(part, *rewriter_.emit(op.regions[0], pair));
    });
  }

  void emit_strip(const Run& run, const Index& first, bool is_inside) {
    strips_.clear();
    std::set<Value> written;
    for (const MemoryUse& access : run.accesses) {
      if (!access.is_elementwise) continue;
      if (access.writes && outlives(run, access.memory)) written.insert(access.memory);
      if (strips_.contains(access.memory)) continue;
      const Value strip = strips_[access.memory] = new_strip(access.memory, width_);
      if (!access.reads || !outlives(run, access.memory)) continue;
      each_lane(first, [&](const Index& index) {
        e_.builder.store(element(strip, {lane_}), e_.builder.load(element(rewriter_.renamed(access.memory), index)));
      });
    }
    for (const Op* op : run.ops) emit_on_strip(*op, first, is_inside);
    for (const Value tile : written) {
      each_lane(first, [&](const Index& index) {
        e_.builder.store(element(rewriter_.renamed(tile), index), e_.builder.load(element(strips_.at(tile), {lane_})));
      });
    }
  }

  void finish_reduction(const Op& op, Value parts, const Index& row) {
    const Value total = new_strip(parts, 1);
    Op last{.code = OpCode::reduce,
            .operands = {parts, total, rewriter_.renamed(op.operands[2])},
            .number = e_.builder.domain({width_}),
            .regions = {rewriter_.copy(op.regions[0])}};
    e_.builder.emit(std::move(last));
    e_.builder.store(element(rewriter_.renamed(op.operands[1]), row), e_.builder.load(element(total, {number(0)})));
  }

  // The strips that need no guards come first, in a loop of their own.
  void emit_row(const Run& run, Index row, std::int64_t strips) {
    row.push_back(number(0));
    Value inside = number(strips);
    parts_.clear();
    for (const Op* op : run.ops) {
      if (op->code == OpCode::copy) inside = strips_inside(moved(*op, row), inside);
      if (op->code != OpCode::reduce) continue;
      const Value parts = parts_[op] = new_strip(op->operands[0], width_);
      each_lane(row,
                [&](const Index&) { e_.builder.store(element(parts, {lane_}), rewriter_.renamed(op->operands[2])); });
    }
    for (const bool is_inside : {true, false}) {
      if (!is_inside && inside == number(strips)) break;
      count(is_inside ? number(0) : inside, is_inside ? inside : number(strips), [&](Value strip) {
        Index first = row;
        // The mask changes nothing. It shows the C++ compiler that no index wraps, or it would gather and scatter.
        const Value mask = number(std::bit_ceil<std::uint64_t>(strips) - 1);
        first.back() =
            e_.builder.binary(OpCode::multiply, e_.builder.binary(OpCode::bit_and, strip, mask), number(width_));
        emit_strip(run, first, is_inside);
      });
    }
    for (const Op* op : run.ops) {
      if (op->code == OpCode::reduce) finish_reduction(*op, parts_.at(op), row);
    }
  }

  void emit_rows(const Run& run, const Index& outer) {
    const Shape shape = kernel_->tiles[run.ops[0]->number].shape;
    if (outer.size() + 1 == shape.size()) return emit_row(run, outer, shape.back() / width_);
    count(number(0), number(shape[outer.size()]), [&](Value position) {
      Index index = outer;
      index.push_back(position);
      emit_rows(run, index);
    });
  }

  ir::Kernel* kernel_;
  Uses uses_;
  std::int64_t width_;  // four vectors of float32
  RunFinder finder_;
  lang::Elaborator e_;
  Rewriter rewriter_;
  std::map<const Op*, const Run*> run_of_;
  std::map<Value, Value> strips_;     // what stands for each fragment in the strip being emitted
  std::map<const Op*, Value> parts_;  // of each reduction, one for each lane
  const Op* loop_ = nullptr;          // the `parallel` being emitted
  Value lane_;
  bool is_unfused_ = false;
};

}  // namespace

void fuse_strips(ir::Kernel& kernel, const Target& target) {
  if (target.family == Family::cpu) Fusion(kernel, target).run();
}

}  // namespace bitlathe::passes
