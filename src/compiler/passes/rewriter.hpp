#pragma once

#include <functional>
#include <optional>
#include <span>
#include <unordered_map>

#include "compiler/ir/builder.hpp"

namespace bitlathe::passes {

// Builds a kernel's body anew, operation by operation, so that a pass only has to say what it changes.
class Rewriter {
 public:
  // Gets an operation whose operands are already the new ones. Emits what takes its place and returns the result.
  using Rule = std::function<std::optional<ir::Value>(Rewriter&, const ir::Op&)>;

  Rewriter(ir::Builder& builder, Rule rule) : builder_(&builder), rule_(std::move(rule)) {}

  static void rewrite(ir::Kernel& kernel, Rule rule);

  ir::Builder& builder() { return *builder_; }

  // What the rule is looking at, as it was: with its regions and its old operands.
  [[nodiscard]] const ir::Op& original() const { return *original_; }

  [[nodiscard]] ir::Value renamed(ir::Value value) const;
  void rename(ir::Value old, ir::Value value) { renamed_[old.id] = value; }

  // Passes an old operation through the rule. It may be done again and again.
  void emit(const ir::Op& old);

  // Emits a region's operations in place, and returns what it yields.
  std::optional<ir::Value> emit(const ir::Region& region, std::span<const ir::Value> arguments);

  // Emits the operation unchanged, but for folding.
  std::optional<ir::Value> keep(const ir::Op& op);

  // Emits an instruction's body in the place of a call.
  std::optional<ir::Value> expand(const ir::Op& call);

  // A region of its own, with new arguments.
  ir::Region copy(const ir::Region& region);

 private:
  ir::Builder* builder_;
  Rule rule_;
  std::unordered_map<int, ir::Value> renamed_;
  const ir::Op* original_ = nullptr;
};

}  // namespace bitlathe::passes
