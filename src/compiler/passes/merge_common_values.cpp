#include <map>
#include <numeric>
#include <vector>

#include "compiler/ir/ir.hpp"
#include "compiler/passes/passes.hpp"

namespace bitlathe::passes {
namespace {

class Merger {
 public:
  explicit Merger(const ir::Kernel& kernel) : kernel_(&kernel), first_(kernel.values.size()) {
    std::iota(first_.begin(), first_.end(), 0);
  }

  void merge(ir::Region& region) {
    std::vector<Table::iterator> added;
    for (ir::Op& op : region.ops) {
      for (ir::Value& operand : op.operands) operand.id = first_[operand.id];
      for (ir::Region& inner : op.regions) merge(inner);
      if (!op.result || !kernel_->is_pure(op)) continue;
      const auto [entry, is_new] = known_.try_emplace(key_of(op, kernel_->type(*op.result)), op.result->id);
      first_[op.result->id] = entry->second;
      if (is_new) added.push_back(entry);
    }
    for (ir::Value& value : region.yields) value.id = first_[value.id];
    for (const Table::iterator entry : added) known_.erase(entry);
  }

 private:
  using Table = std::map<std::vector<std::int64_t>, int>;

  [[nodiscard]] std::vector<std::int64_t> key_of(const ir::Op& op, ir::Type type) const {
    std::vector<std::int64_t> key{static_cast<int>(op.code), op.number, static_cast<int>(type.dtype), type.lanes};
    for (const ir::Value operand : op.operands) {  // equal constants need not be one value
      const ir::ValueInfo& info = kernel_->info(operand);
      key.push_back(info.constant ? -1 - static_cast<int>(info.type.dtype) : operand.id);
      if (info.constant) key.push_back(static_cast<std::int64_t>(*info.constant));
    }
    return key;
  }

  const ir::Kernel* kernel_;
  std::vector<int> first_;  // for each value, the first that equals it
  Table known_;
};

}  // namespace

void merge_common_values(ir::Kernel& kernel, const Target& /*target*/) {
  Merger(kernel).merge(kernel.body);
  for (ir::Instruction& instruction : kernel.instructions) Merger(kernel).merge(instruction.body);
}

}  // namespace bitlathe::passes
