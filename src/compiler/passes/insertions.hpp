#pragma once

#include <functional>
#include <iterator>
#include <unordered_map>
#include <utility>

#include "compiler/ir/builder.hpp"

namespace bitlathe::passes {

// Operations to go around others. They are kept aside until `apply`, so that pointers into the body hold until then.
class Insertions {
 public:
  explicit Insertions(ir::Kernel& kernel) : builder(kernel) {}

  ir::Builder builder;

  void before(const ir::Op& op, const std::function<void()>& fill) { add(around_[&op].first, op, fill); }
  void after(const ir::Op& op, const std::function<void()>& fill) { add(around_[&op].second, op, fill); }
  void apply() { apply(builder.kernel().body); }

 private:
  void add(ir::Region& region, const ir::Op& op, const std::function<void()>& fill) {
    builder.where = op.where;
    builder.extend(region, fill);
  }

  void apply(ir::Region& region) {
    std::vector<ir::Op> ops;
    for (ir::Op& op : region.ops) {
      for (ir::Region& inner : op.regions) apply(inner);
      auto [first, last] = std::move(around_[&op]);
      std::ranges::move(first.ops, std::back_inserter(ops));
      ops.push_back(std::move(op));
      std::ranges::move(last.ops, std::back_inserter(ops));
    }
    region.ops = std::move(ops);
  }

  std::unordered_map<const ir::Op*, std::pair<ir::Region, ir::Region>> around_;
};

}  // namespace bitlathe::passes
