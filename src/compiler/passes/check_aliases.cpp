#include <algorithm>
#include <map>

#include "compiler/passes/passes.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::passes {
namespace {

using ir::Op;
using ir::OpCode;
using ir::Value;

struct Mention {
  const Op* op;  // on tiles, or a thread's own
  int position;  // in the order of the text
  bool writes;

  [[nodiscard]] bool is_handed_over() const { return writes && op->text == ir::carrying; }
};

class Checker {
 public:
  explicit Checker(const ir::Kernel& kernel) : kernel_(&kernel), uses_(kernel) { note(kernel.body, nullptr); }

  void run() const {
    for (const auto& [op, source, target] : handovers_) {
      const Op* around = uses_.parent(*op);
      const auto is_renewed_there = [&](const Mention& use) {
        return use.is_handed_over() && uses_.parent(*use.op) == around;
      };
      const bool reaches_next_turn = around != nullptr && around->code != OpCode::if_else &&
                                     !is_inside(around, target) && !is_inside(around, source) &&
                                     std::ranges::none_of(all_.at(source), is_renewed_there);
      const int start = reaches_next_turn                                      ? spans_.at(around).first
                        : around != nullptr && around->code == OpCode::if_else ? spans_.at(around).second
                                                                               : spans_.at(op).second;
      check(after(start, source), after(start, target));
      check(after(start, target), after(start, source));
    }
  }

 private:
  void note(const ir::Region& region, const Op* whole) {
    for (const Op& op : region.ops) {
      const Op* owner = whole != nullptr ? whole : &op;
      spans_[&op].first = ++count_;
      for (const auto& [memory, writes] : uses_.touches(op)) {
        if (kernel_->type(memory).space != ir::Space::fragment) continue;
        all_[memory].push_back({owner, count_, writes});
        if (owner->text == ir::carrying && writes) handovers_.push_back({owner, last_read_, memory});
        if (!writes) last_read_ = memory;
      }
      for (const ir::Region& inner : op.regions)
        note(inner, whole != nullptr || is_on_tiles(op.code) ? owner : nullptr);
      spans_[&op].second = count_;
    }
  }

  [[nodiscard]] bool is_inside(const Op* loop, Value tile) const {
    return uses_.child_of(loop, *uses_.definition(tile)) != nullptr;
  }

  // Until the tile is given another's elements.
  [[nodiscard]] std::span<const Mention> after(int start, Value tile) const {
    const std::vector<Mention>& all = all_.at(tile);
    const auto first = std::ranges::upper_bound(all, start, {}, &Mention::position);
    return {first, std::find_if(first, all.end(), [](const Mention& use) { return use.is_handed_over(); })};
  }

  static void check(std::span<const Mention> one, std::span<const Mention> other) {
    const auto write = std::ranges::find_if(one, &Mention::writes);
    if (write == one.end() || other.empty()) return;
    throw compile_error(write->op->where,
                        "this changes a tile in place that also goes by another name, which a run-time branch or loop "
                        "has set; that name would not see the change. Make a new tile, as with T.cast");
  }

  struct Handover {
    const Op* op;
    Value source;
    Value target;
  };

  const ir::Kernel* kernel_;
  Uses uses_;
  int count_ = 0;
  Value last_read_;
  std::map<const Op*, std::pair<int, int>> spans_;
  std::map<Value, std::vector<Mention>> all_;
  std::vector<Handover> handovers_;
};

}  // namespace

void check_aliases(ir::Kernel& kernel, const Target& /*target*/) { Checker(kernel).run(); }

}  // namespace bitlathe::passes
