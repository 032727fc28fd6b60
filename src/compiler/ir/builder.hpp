#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "compiler/ir/ir.hpp"

namespace bitlathe::ir {

// Appends operations to a region, and folds those whose results it can already tell. Operands must have the types
// that the verifier asks for.
class Builder {
 public:
  static constexpr int max_values = 2'000'000;

  explicit Builder(Kernel& kernel) : kernel_(&kernel) {}

  Location where;  // given to each new operation

  [[nodiscard]] Kernel& kernel() const { return *kernel_; }
  [[nodiscard]] Type type(Value value) const { return kernel_->type(value); }
  [[nodiscard]] std::optional<std::int64_t> known_integer(Value value) const;

  // The region of what `fill` emits.
  Region region(const std::function<void()>& fill);
  // Goes on emitting into a region that was made before.
  void extend(Region& region, const std::function<void()>& fill);
  [[nodiscard]] int depth() const { return static_cast<int>(open_.size()); }
  [[nodiscard]] const Region& current() const { return *open_.back(); }

  Value fresh(Type type, std::string name = {});
  Value constant(DType dtype, Bits bits);
  Value integer(DType dtype, std::int64_t value);

  Value binary(OpCode code, Value a, Value b);
  Value select(Value condition, Value if_true, Value if_false);
  Value cast(Value value, DType dtype);
  Value bitcast(Value value, Type type);
  Value vector(const std::vector<Value>& lanes);
  Value broadcast(Value scalar, int lanes) { return vector(std::vector(lanes, scalar)); }
  Value extract(Value vector, int lane);
  Value offset(Value pointer, Value elements);
  Value allocate(Type pointer, std::int64_t count);
  Value allocate(Type pointer, Tile tile);
  Value load(Value pointer);
  void store(Value pointer, Value value);

  // What an operation on tiles takes as its `number`.
  std::int64_t domain(Shape shape);
  void copy(Value source, Value target);  // one whole tile to another

  // Any operation, unfolded: with a new result, or as it is.
  Value emit(Op op, Type result);
  void emit(Op op);

 private:
  std::optional<Value> simplified(OpCode code, Value a, Value b);
  [[nodiscard]] std::optional<Value> repeated_lane(Value value) const;

  Kernel* kernel_;
  std::vector<Region*> open_;
  std::map<std::tuple<DType, Bits>, Value> constants_;
  std::unordered_map<int, std::vector<Value>> lanes_of_;  // of each result of `vector`
  std::unordered_map<int, Value> source_of_;              // of each result of `bitcast`
};

}  // namespace bitlathe::ir
