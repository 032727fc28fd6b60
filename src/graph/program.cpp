#include "graph/program.hpp"

#include <algorithm>
#include <cmath>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t most_varying = 32;  // elements of a shaping input, each of which may be a variable
constexpr std::int64_t shape_like = 8;     // elements

// Nothing, unless they are few and whole.
std::optional<Shape> whole_numbers(const ArrayView& view) {
  if (element_count(view.shape) > most_varying || is_narrow_float(view.dtype)) return std::nullopt;
  Shape numbers;
  for (std::int64_t i = 0; i < element_count(view.shape); ++i) {
    const double value = load_number(static_cast<const std::byte*>(view.data) + i * size_of(view.dtype), view.dtype);
    if (value != std::floor(value) || std::abs(value) > 0x1p24 || (value == 0 && std::signbit(value))) return {};
    numbers.push_back(static_cast<std::int64_t>(value));
  }
  return numbers;
}

// Whether planning had better compute it than a kernel. Data such as tokens would make too many plans.
bool is_arithmetic_on_shapes(const Tensor& tensor, const Tensor& needed) {
  const auto is_random = [](const Expr& one) { return one->function == Function::random; };
  return tensor.is_known() || (are_fixed(tensor.shape) && tensor.count() <= shape_like &&
                               needed.dtype != DType::boolean && (!is_float(tensor.dtype) || is_float(needed.dtype)) &&
                               (!tensor.body || (tensor.body->kind != Kind::reduce &&
                                                 std::ranges::none_of(find_all(tensor.body, Kind::apply), is_random))));
}

void add_shaping(Program& program, const Graph& graph, const NeedsValues& need) {
  std::set<Tensor*> cone{need.tensor};
  for (auto next = graph.tensors.rbegin(); next != graph.tensors.rend(); ++next) {
    if (cone.contains(*next) && !(*next)->is_known())
      std::ranges::copy((*next)->sources(), std::inserter(cone, cone.end()));
  }
  const auto is_cheap = [&](const Tensor* tensor) { return is_arithmetic_on_shapes(*tensor, *need.tensor); };
  const std::size_t before = program.shaping.size();
  if (need.tensor->role == Tensor::Role::input || std::ranges::all_of(cone, is_cheap)) {
    for (std::size_t i = 0; i < graph.inputs.size(); ++i) {
      if (cone.contains(graph.inputs[i]) && !graph.inputs[i]->is_known()) program.shaping.insert(i);
    }
  }
  if (program.shaping.size() == before) throw NeedsCut{need.node, need.tensor->name};
}

// A concatenation or a scatter is made where the caller gets it. Anything else is copied there, which fuses.
Tensor& as_output(Graph& graph, Tensor& given) {
  Tensor* source = given.is_view ? copied_source(given.body, given.shape) : &given;
  const bool is_free = source != nullptr && source->has_parts() && !source->is_stored && source->dtype == given.dtype;
  Tensor& output = is_free ? *source : graph.stored(given);
  std::tie(output.is_stored, output.name) = std::pair(true, given.name);
  return output;
}

}  // namespace

Outline Call::outline() const {
  Outline outline;
  std::string form = program->label;
  const auto add = [&](char mark, const Shape& numbers) {
    form.append({mark, static_cast<char>(numbers.size())});
    outline.numbers.insert(outline.numbers.end(), numbers.begin(), numbers.end());
  };
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto* array = std::get_if<ArrayView>(&inputs[i]);
    form += array != nullptr ? name_of(array->dtype) : "weight";
    if (array == nullptr) {
      form += bracketed(std::get<Weight>(inputs[i]).shape());
    } else if (!values.contains(i)) {
      add('e', array->shape);
    } else {
      form += bracketed(array->shape);
      const std::optional<Shape> numbers = whole_numbers(values.at(i).view);
      numbers ? add('v', *numbers) : void(form += letters_in(values.at(i)));
    }
  }
  for (const Shape& strides : pitches) add('s', strides);
  outline.form = key_of(form);
  return outline;
}

bool Call::build(Graph& graph, const Sizes& sizes) const {
  auto next = [rest = std::span(sizes)](std::size_t count) mutable {
    const std::span taken = std::exchange(rest, rest.subspan(count)).first(count);
    return Sizes(taken.begin(), taken.end());
  };
  const auto input_for = [&](std::size_t i) -> Tensor& {
    const auto* array = std::get_if<ArrayView>(&inputs[i]);
    if (array == nullptr)
      return graph.add({Tensor::Role::weight, DType::float32, sizes_of(std::get<Weight>(inputs[i]).shape())});
    if (!values.contains(i)) {
      const Sizes shape = next(array->shape.size());
      return graph.add({Tensor::Role::input, array->dtype, shape, program->names[i]});
    }
    if (!whole_numbers(values.at(i).view)) return graph.constant(values.at(i), {});
    Exprs elements;
    for (const Size& size : next(element_count(array->shape))) elements.push_back(cast(whole(size), array->dtype));
    return graph.listed(array->dtype, elements, sizes_of(array->shape));
  };
  for (std::size_t i = 0; i < inputs.size(); ++i) graph.inputs.push_back(&input_for(i));
  try {
    for (Tensor* output : program->build(graph, graph.inputs)) graph.outputs.push_back(&as_output(graph, *output));
  } catch (const NeedsValues& need) {
    add_shaping(*program, graph, need);
    return false;
  }
  for (std::size_t i = 0; i < pitches.size(); ++i) {
    Tensor& port = i < inputs.size() ? *graph.inputs[i] : *graph.outputs[i - inputs.size()];
    const Sizes strides = next(pitches[i].size());
    if (strides.size() == port.shape.size() && !port.is_known()) port.strides = strides;
  }
  return true;
}

}  // namespace bitlathe::graph
