#include "graph/fold.hpp"

#include <algorithm>
#include <cstring>
#include <set>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "graph/functions.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"

namespace bitlathe::graph {
namespace {

using ir::Bits;

constexpr std::int64_t longest_run = 512;
constexpr std::int64_t task_size = 1 << 17;  // elements

template <typename Work>
void with_word(DType dtype, const Work& work) {
  const int size = size_of(dtype);
  size == 1   ? work(std::uint8_t{})
  : size == 2 ? work(std::uint16_t{})
  : size == 4 ? work(std::uint32_t{})
              : work(Bits{});
}

// Works out a run of elements along one axis at a time. A node keeps its values until one of its axes moves.
class Evaluator {
 public:
  Evaluator(const Expr& root, Expr run_axis, int longest) : run_axis_(std::move(run_axis)), longest_(longest) {
    root_ = place(root);
    slots_[root_].is_spread = true;
  }

  void move(const Expr& axis, std::int64_t position) {
    if (const auto found = places_.find(axis->key); axis->kind == Kind::axis && found != places_.end()) {
      Slot& slot = slots_[found->second];
      if (slot.is_wide || slot.position != position) slot.moved = ++clock_;
      slot.position = position;
    }
  }

  const Bits* run(int count) {
    count_ = count;
    return values(root_);
  }

 private:
  struct Slot {
    Expr expr;
    std::vector<int> operands;
    std::vector<int> axes;
    bool is_wide = false;    // it differs along the run
    bool is_spread = false;  // or else is wanted in every lane all the same
    std::vector<Bits> values = {};
    std::int64_t position = 0;  // of an axis
    std::int64_t moved = 0;
    std::int64_t computed = -1;
  };

  int place(const Expr& expr) {
    if (const auto found = places_.find(expr->key); found != places_.end()) return found->second;
    Slot slot{expr, {}, {}, depends_on(expr, run_axis_)};
    const bool is_load = expr->kind == Kind::load;
    for (const Expr& operand : is_load ? Exprs{flat(expr->operands, expr->tensor->shape)} : expr->operands) {
      slots_[slot.operands.emplace_back(place(operand))].is_spread |= slot.is_wide;
    }
    if (expr->kind == Kind::axis) axis_slots_[expr->first()] = static_cast<int>(slots_.size());
    for (const std::int64_t id : expr->axes) {
      if (axis_slots_.contains(id)) slot.axes.push_back(axis_slots_[id]);
    }
    slot.values.resize(longest_);
    slots_.push_back(std::move(slot));
    return places_[expr->key] = static_cast<int>(slots_.size()) - 1;
  }

  const Bits* values(int number) {
    Slot& slot = slots_[number];
    if (slot.computed < 0 || std::ranges::any_of(slot.axes, [&](int at) { return slots_[at].moved > slot.computed; })) {
      compute_slot(slot, slot.is_wide ? count_ : 1);
      if (!slot.is_wide && slot.is_spread) std::ranges::fill(slot.values, Bits{slot.values[0]});
      slot.computed = clock_;
    }
    return slot.values.data();
  }

  void reduce(Slot& slot, int count) {
    const Node& node = *slot.expr;
    const Exprs bound(node.operands.begin() + 1, node.operands.end());
    std::fill_n(slot.values.begin(), count, identity_of(node.function, node.dtype)->first());
    for (std::int64_t step = 0, steps = count_of(bound).hint(); step < steps; ++step) {
      for (std::int64_t rest = step; const Expr& axis : bound) {
        move(axis, rest % extent_of(axis).hint());
        rest /= extent_of(axis).hint();
      }
      compute(node.function, node.dtype, slot.values.data(), values(slot.operands[0]), slot.values.data(), count);
    }
  }

  void gather(const Tensor& tensor, const Bits* offsets, Bits* result, int count) {
    const auto* bytes = static_cast<const std::byte*>(tensor.data.view.data);
    with_word(tensor.dtype, [&](auto word) {
      for (int i = 0; i < count; ++i) {
        std::memcpy(&word, bytes + offsets[i] * sizeof word, sizeof word);
        result[i] = tensor.dtype == DType::boolean && word != 0 ? 1 : word;
      }
    });
    if (is_narrow_float(tensor.dtype)) ir::cast_function(tensor.dtype, DType::float32)(result, result, result, count);
  }

  void compute_slot(Slot& slot, int count) {
    const Node& node = *slot.expr;
    if (node.kind == Kind::reduce) return reduce(slot, count);
    Bits* result = slot.values.data();
    std::array<const Bits*, 3> in{};
    for (std::size_t i = 0; i < std::min(slot.operands.size(), in.size()); ++i) in.at(i) = values(slot.operands[i]);
    const std::int64_t first = node.numbers.empty() ? 0 : node.first();
    const auto each = [&](const auto& of_integer) {
      for (int i = 0; i < count; ++i) result[i] = of_integer(static_cast<std::int64_t>(in[0][i]), i);
    };
    switch (node.kind) {
      case Kind::axis:
        for (int i = 0; i < count; ++i) result[i] = slot.position + i;
        break;
      case Kind::sum:
        std::fill_n(result, count, node.numbers.back().hint());
        for (std::size_t term = 0; term < slot.operands.size(); ++term) {
          in[0] = values(slot.operands[term]);
          each([&, factor = node.numbers[term].hint()](std::int64_t value, int i) {
            return result[i] + value * factor;
          });
        }
        break;
      case Kind::quotient: each([&](std::int64_t at, int) { return at / first - (at % first < 0 ? 1 : 0); }); break;
      case Kind::remainder:
        each([&](std::int64_t at, int) { return at % first + (at % first < 0 ? first : 0); });
        break;
      case Kind::clamped: each([&](std::int64_t at, int) { return std::clamp<std::int64_t>(at, 0, first - 1); }); break;
      case Kind::checked:
        each([&](std::int64_t at, int) { return at >= 0 && at < first ? at : checked(whole(at), first)->first(); });
        break;
      case Kind::number: result[0] = first; break;
      case Kind::inside: each([&](std::int64_t at, int) { return at >= 0 && at < first ? 1 : 0; }); break;
      case Kind::load: gather(*node.tensor, in[0], result, count); break;
      case Kind::field:
        each([&, sign = node.dtype == DType::int8 ? 1 << (first - 1) : 0](std::int64_t byte, int i) {
          return (((byte >> in[1][i] & ((1 << first) - 1)) ^ sign) - sign) & 0xFF;
        });
        break;
      case Kind::dequantize:
        ir::cast_function(node.operands[0]->dtype, DType::float32)(in[0], in[0], result, count);
        compute(Function::subtract, DType::float32, result, in[1], result, count);
        compute(Function::multiply, DType::float32, result, in[2], result, count);
        if (node.dtype != DType::float32) ir::cast_function(DType::float32, node.dtype)(result, result, result, count);
        break;
      case Kind::cast: ir::cast_function(node.operands[0]->dtype, node.dtype)(in[0], in[0], result, count); break;
      case Kind::bitcast: std::copy_n(in[0], count, result); break;
      case Kind::select: each([&](std::int64_t holds, int i) { return in[holds != 0 ? 1 : 2][i]; }); break;
      default: compute(node.function, node.operands[0]->dtype, in[0], in[slot.operands.size() - 1], result, count);
    }
  }

  Expr run_axis_;
  int longest_;
  int count_ = 0;
  int root_ = 0;
  std::int64_t clock_ = 0;
  std::vector<Slot> slots_;
  std::map<Key, int> places_;
  std::map<std::int64_t, int> axis_slots_;
};

Array fold_alone(const Expr& body, const Shape& shape, DType dtype, void* memory) {
  Array result =
      memory != nullptr ? Array{{memory, dtype, shape, row_major_strides(shape)}, {}} : host_array(dtype, shape);
  Exprs axes = axes_of(sizes_of(shape));
  std::erase_if(axes, [](const Expr& one) { return one->kind != Kind::axis; });
  if (axes.empty()) axes.push_back(whole(0));
  const std::int64_t columns = extent_of(axes.back()).hint();
  const std::int64_t length = std::min(columns, longest_run);
  const std::int64_t runs_in_row = ceil_div(columns, length);
  const std::int64_t runs = element_count(shape) / columns * runs_in_row;
  const std::int64_t together = task_size / length;
  const Expr stored = cast(body, dtype);
  const auto task = [&](std::int64_t number) {
    Evaluator evaluator(stored, axes.back(), static_cast<int>(length));
    for (std::int64_t run = number * together; run < std::min(runs, (number + 1) * together); ++run) {
      const std::int64_t position = run / runs_in_row * columns + run % runs_in_row * length;
      for (std::int64_t i = std::ssize(axes), rest = position; i-- > 0; rest /= extent_of(axes[i]).hint())
        evaluator.move(axes[i], rest % extent_of(axes[i]).hint());
      const auto count = static_cast<int>(std::min(length, columns - position % columns));
      const Bits* values = evaluator.run(count);
      with_word(dtype, [&]<typename Word>(Word) {
        std::copy_n(values, count, static_cast<Word*>(result.view.data) + position);
      });
    }
  };
  runs <= together ? task(0) : void(cpu::parallel_for(ceil_div(runs, together), task));
  return result;
}

}  // namespace

// Chains of constants can be long, so this does not recurse.
Array fold(const Expr& body, const Sizes& shape, DType dtype, void* memory) {
  std::map<std::int64_t, Tensor*> missing;
  std::vector<Expr> waiting{body};
  while (!waiting.empty()) {
    const Exprs loads = find_all(waiting.back(), Kind::load);
    waiting.pop_back();
    for (const Expr& one : loads) {
      if (one->tensor->data.view.data == nullptr && one->tensor->fetch) one->tensor->data = one->tensor->fetch();
      if (one->tensor->data.view.data == nullptr && missing.emplace(one->tensor->serial, one->tensor).second)
        waiting.push_back(one->tensor->body);
    }
  }
  for (const auto& [serial, tensor] : missing)
    tensor->data = fold_alone(tensor->body, hints_of(tensor->shape), tensor->dtype, nullptr);
  return fold_alone(body, hints_of(shape), dtype, memory);
}

Array values_of(Tensor& tensor) {
  return tensor.count() > 0 ? fold(tensor(axes_of(tensor.shape)), tensor.shape, tensor.dtype)
                            : host_array(tensor.dtype, hints_of(tensor.shape));
}

}  // namespace bitlathe::graph
