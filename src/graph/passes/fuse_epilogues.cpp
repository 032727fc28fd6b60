#include <algorithm>
#include <numbers>
#include <set>

#include "base/support/text.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {
namespace {

// Each term's factor, by its unknowns. Exporters write one function in many ways, which this form makes alike.
using Expansion = std::map<std::multiset<std::string>, double>;
constexpr std::size_t most_terms = 16;

std::string spelled(const Expansion& sum) {
  return join(sum, " + ",
              [](const auto& term) { return text("{:.6g} {}", term.second, join(term.first, " ", std::identity())); });
}

Expansion times(const Expansion& a, const Expansion& b) {
  Expansion result;
  for (const auto& [left, first] : a) {
    for (const auto& [right, second] : b) {
      std::multiset<std::string> unknowns = left;
      unknowns.insert(right.begin(), right.end());
      result[unknowns] += first * second;
    }
  }
  return result;
}

// Whatever is no sum or product is one more unknown.
Expansion expanded(const Expr& expr, std::map<Key, Expansion>& known) {
  if (const auto found = known.find(expr->key); found != known.end()) return found->second;
  if (const std::optional<double> value = known_number(expr)) return {{{}, *value}};
  Expansion opaque{{{text("#{} {}", expr->key.first, expr->key.second)}, 1}};
  if (expr->kind != Kind::apply) return opaque;
  Expansion a = expanded(expr->operands[0], known);
  const Expansion b = expanded(expr->operands.back(), known);
  const std::optional<double> number = known_number(expr->operands.back());
  if (expr->function == Function::add || expr->function == Function::subtract) {
    for (const auto& [unknowns, factor] : b) a[unknowns] += expr->function == Function::add ? factor : -factor;
  } else if (expr->function == Function::multiply) {
    a = times(a, b);
  } else if (expr->function == Function::divide) {
    a = times(a, number ? Expansion{{{}, 1 / *number}} : Expansion{{{text("1/({})", spelled(b))}, 1}});
  } else {
    a = {{{text("f{}({}, {})", static_cast<int>(expr->function), spelled(a), spelled(b))}, 1}};
  }
  const bool is_short = a.size() <= most_terms && spelled(a).size() < 1000;
  return known[expr->key] = is_short ? a : opaque;
}

// Those of kernels/matmul/activation_functions.py that are looked for, as models compute them.
std::vector<std::pair<std::string, Expr>> activations_of(const Expr& x) {
  const auto sigmoid = [](const Expr& z) { return number(1, z->dtype) / (call(Function::exp, z * -1) + 1); };
  const Expr inner = (x + x * x * x * 0.044715) * (std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  return {{"", x},
          {"relu", call(Function::maximum, x, number(0, x->dtype))},
          {"silu", x * sigmoid(x)},
          {"gelu", x * 0.5 * (call(Function::erf, x / std::numbers::sqrt2) + 1)},
          {"gelu_tanh", x * sigmoid(inner * 2)},
          {"gelu_tanh", x * 0.5 * (call(Function::tanh, inner) + 1)}};
}

bool is_addition(const Expr& expr) { return applies(expr, Function::add); }

// One of the library's products, as an elementwise tensor uses it.
struct Use {
  Tensor* product;
  Expr value;  // with the bias
  Expr bias = {};
};

class Matcher {
 public:
  Matcher(Graph& graph, Tensor& tensor, const Sizes& shape)
      : graph_(&graph),
        tensor_(&tensor),
        shape_(shape),
        axes_(axes_of(shape)),
        body_(substitute(tensor.body, axes_of(tensor.shape), digits(flat(axes_, shape), tensor.shape))) {}

  // If the tensor is an epilogue of these one or two products, it becomes their matmul.
  void fuse(const std::vector<Tensor*>& products) {
    split_residual(products);
    std::vector<Use> uses;
    for (Tensor* product : products) uses.push_back(use_of(*product));
    for (std::size_t turn = 0; turn < uses.size(); ++turn, std::ranges::reverse(uses)) {
      std::map<Key, Expansion> known;
      for (const Use& use : uses) known[use.value->key] = {{{text("u{}", known.size())}, 1}};
      const std::string wanted = spelled(expanded(body_, known));
      for (const auto& [name, activated] : activations_of(uses[0].value)) {
        if (spelled(expanded(uses.size() == 2 ? activated * uses[1].value : activated, known)) == wanted)
          return become_matmul(uses, name);
      }
    }
  }

 private:
  void split_residual(const std::vector<Tensor*>& products) {
    for (std::size_t side = 0; side < 2 && is_addition(body_) && !residual_; ++side) {
      const Expr addend = body_->operands[side];
      if (addend->kind != Kind::load || addend->is_constant || std::ranges::count(products, addend->tensor) > 0)
        continue;
      std::tie(residual_, body_) = std::pair(addend, Expr(body_->operands[1 - side]));
    }
  }

  Use use_of(Tensor& product) const {
    const Expr element = product(axes_);
    for (const Expr& sum : find_all(body_, Kind::apply)) {
      for (std::size_t side = 0; side < 2 && is_addition(sum); ++side) {
        const Expr& addend = sum->operands[side];
        if (same(sum->operands[1 - side], element) && addend->is_constant && !depends_on(addend, axes_[0]))
          return {&product, sum, addend};
      }
    }
    return {&product, element};
  }

  // A row of each in turn.
  Tensor& gated_weight(Tensor& gate, Tensor& up) const {
    return graph_->add(
        {.role = Tensor::Role::weight,
         .shape = {2 * shape_[1], gate.shape[1]},
         .pack = [gate = gate.pack, up = up.pack] { return concat(std::array{gate(), up()}, true); },
         .is_constant = true,
         .key = key_of(text("gated {} {} {} {}", gate.key.first, gate.key.second, up.key.first, up.key.second))});
  }

  [[nodiscard]] Tensor* bias_of(const std::vector<Use>& uses) const {
    if (std::ranges::none_of(uses, [](const Use& use) { return use.bias != nullptr; })) return nullptr;
    const std::int64_t count = std::ssize(uses);
    Tensor& bias = graph_->compute(DType::float32, {count * shape_[1]}, [&](const Exprs& index) {
      const auto of = [&](const Use& use) {
        return use.bias ? substitute(use.bias, {axes_[1]}, {quotient(index[0], count)}) : number(0, DType::float32);
      };
      return count == 1 ? of(uses[0]) : select(inside(remainder(index[0], 2), 1), of(uses[0]), of(uses[1]));
    });
    if (std::ranges::count(graph_->tensors, &bias) == 0) graph_->tensors.push_back(&bias);  // an equal one was dropped
    return &bias;
  }

  void become_matmul(const std::vector<Use>& uses, const std::string& activation) {
    Tensor& tensor = *tensor_;
    tensor.parts = uses[0].product->parts;
    if (uses.size() == 2) tensor.parts[1] = &gated_weight(*tensor.parts[1], *uses[1].product->parts[1]);
    tensor.epilogue = {bias_of(uses), nullptr, activation, uses.size() == 2};
    if (residual_)
      tensor.epilogue.residual =
          &graph_->add({.dtype = residual_->tensor->dtype, .shape = shape_, .body = residual_, .is_stored = true});
    for (const Use& use : uses) tensor.operators.insert(use.product->operators.begin(), use.product->operators.end());
    tensor.role = Tensor::Role::product;
    tensor.body = nullptr;
  }

  Graph* graph_;
  Tensor* tensor_;
  Sizes shape_;  // of the matmul's result
  Exprs axes_;
  Expr body_;
  Expr residual_;
};

bool may_be_gate_and_up(const Tensor& a, const Tensor& b) {
  const Tensor& x = *a.parts[0];
  return identical(a.shape, b.shape) && x.body && b.parts[0]->body && same(x.body, b.parts[0]->body) &&
         a.parts[1]->pack && a.parts[1]->shape == b.parts[1]->shape && a.parts[1]->name == b.parts[1]->name;
}

}  // namespace

void fuse_epilogues(Graph& graph, const Settings& settings) {
  std::map<const Tensor*, int> users;
  std::set<const Tensor*> kept;  // as they are
  std::set<const Tensor*> bare;  // products that have no epilogue
  for (Tensor* tensor : graph.tensors) {
    for (const Tensor* source : tensor->sources()) ++users[source];
    if (tensor->has_parts()) kept.insert(tensor->parts.begin(), tensor->parts.end());
    if (!tensor->strides.empty()) kept.insert(tensor);
    if (tensor->role == Tensor::Role::product) bare.insert(tensor);
  }
  // A float32 result would keep a GPU from its fastest kernels.
  if (settings.floats != DType::float32) kept.insert(graph.outputs.begin(), graph.outputs.end());

  for (Tensor* tensor : std::exchange(graph.tensors, {})) {
    std::vector<Tensor*> products = tensor->body ? tensor->sources() : std::vector<Tensor*>{};
    std::erase_if(products, [&](const Tensor* source) { return !bare.contains(source) || users[source] > 1; });
    if (products.size() == 2 && !may_be_gate_and_up(*products[0], *products[1])) products.pop_back();
    if (!products.empty() && products.size() <= 2 && !kept.contains(tensor) && is_float(tensor->dtype) &&
        tensor->dtype != DType::float64 && identical(tensor->count(), products[0]->count()) && tensor->count() > 0)
      Matcher(graph, *tensor, products[0]->shape).fuse(products);
    graph.tensors.push_back(tensor);
  }
  remove_unused(graph);
}

}  // namespace bitlathe::graph
