#include <algorithm>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "graph/graph.hpp"

namespace bitlathe::graph {
namespace {

// Letters stand for themselves, and the axes of an ellipsis for the numbers from 1 up, counted from its end.
using Labels = std::string;

struct Operand {
  Tensor* tensor;
  Labels labels;
};

Labels labels_of(std::string_view term, std::size_t covered) {
  Labels labels;
  for (std::size_t i = 0; i < term.size(); ++i) {
    if (term.substr(i).starts_with("...") && term.find("...") == i) {
      for (std::size_t back = covered; back > 0; --back) labels += static_cast<char>(back);
      i += 2;
    } else if ((term[i] >= 'a' && term[i] <= 'z') || (term[i] >= 'A' && term[i] <= 'Z')) {
      labels += term[i];
    } else {
      throw value_error("the subscripts '{}' may have only letters and one '...'", term);
    }
  }
  return labels;
}

bool has(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }

// The product of one or two operands, summed over all labels that are not kept.
Operand contract(Graph& graph, std::span<const Operand> operands, const Labels& kept) {
  std::map<char, Size> extents;
  Labels summed;
  for (const auto& [tensor, labels] : operands) {
    for (int i = 0; i < tensor->rank(); ++i) {
      Size& extent = extents.try_emplace(labels[i], 1).first->second;
      const Size size = tensor->shape[i];
      if (tensor->shape[labels.find(labels[i])] != size || (extent != 1 && size != 1 && extent != size)) {
        throw value_error("the subscript '{}' stands for both {} and {} elements",
                          labels[i] < 'A' ? "..." : std::string(1, labels[i]), extent, size);
      }
      if (extent == 1) extent = size;
      if (!has(kept + summed, labels[i])) summed += labels[i];
    }
  }
  const auto shape_of = [&](const Labels& labels) {
    Sizes shape;
    for (const char label : labels) shape.push_back(extents.at(label));
    return shape;
  };
  const auto term = [&](const Exprs& outer, const Exprs& inner) {
    Expr result;
    for (const auto& [tensor, labels] : operands) {
      Exprs index;
      for (const char label : labels)
        index.push_back(has(kept, label) ? outer[kept.find(label)] : inner[summed.find(label)]);
      result = result ? result * broadcast_load(*tensor, index) : broadcast_load(*tensor, index);
    }
    return result;
  };
  const Tensor* typed = operands[operands[0].tensor->role == Tensor::Role::weight ? operands.size() - 1 : 0].tensor;
  return {&graph.reduce(Function::add, typed->dtype, shape_of(kept), shape_of(summed), term), kept};
}

}  // namespace

Tensor& einsum(Graph& graph, std::string_view given, const std::vector<Tensor*>& tensors) {
  std::string equation(given);
  std::erase_if(equation, [](char c) { return c == ' ' || c == '\t'; });
  const std::size_t arrow = equation.find("->");
  const std::string left = equation.substr(0, arrow) + ",";
  if (std::ranges::count(left, ',') != std::ssize(tensors))
    throw value_error("'{}' has {} operands, but is given {}", given, std::ranges::count(left, ','), tensors.size());

  std::vector<Operand> operands;
  Labels all;
  std::size_t widest = 0;
  const Tensor* typed = nullptr;
  for (std::size_t start = 0; Tensor * tensor : tensors) {
    const std::string term = left.substr(start, left.find(',', start) - start);
    start += term.size() + 1;
    const std::size_t letters = labels_of(term, 0).size();
    const std::size_t covered = letters < term.size() ? std::max(tensor->shape.size(), letters) - letters : 0;
    if (letters + covered != tensor->shape.size())
      throw value_error("the subscripts '{}' do not fit the shape {}", term, bracketed(tensor->shape));
    all += operands.emplace_back(Operand{tensor, labels_of(term, covered)}).labels;
    widest = std::max(widest, covered);
    if (tensor->role == Tensor::Role::weight) continue;
    if (typed != nullptr && typed->dtype != tensor->dtype)
      throw type_error("its inputs are {} and {}, but must have one dtype", name_of(typed->dtype),
                       name_of(tensor->dtype));
    typed = tensor;
  }
  Labels result = labels_of(arrow == std::string::npos ? "..." : equation.substr(arrow + 2), widest);
  for (char letter = 'A'; arrow == std::string::npos && letter <= 'z'; ++letter) {
    if (std::ranges::count(all, letter) == 1) result += letter;
  }
  for (const char label : result) {
    if (!has(all, label) || std::ranges::count(result, label) > 1)
      throw value_error("the result of '{}' has '{}' twice, or no operand has it", given, label);
  }

  // From left to right, keeping what later operands or the result need.
  for (; operands.size() > 2; operands.erase(operands.begin())) {
    Labels later = result;
    for (const Operand& operand : std::span(operands).subspan(2)) later += operand.labels;
    Labels kept;
    for (const char label : operands[0].labels + operands[1].labels) {
      if (has(later, label) && !has(kept, label)) kept += label;
    }
    operands[1] = contract(graph, std::span(operands).first(2), kept);
  }
  return *contract(graph, operands, result).tensor;
}

}  // namespace bitlathe::graph
