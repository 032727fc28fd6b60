#include <algorithm>
#include <limits>
#include <set>

#include "base/support/integers.hpp"
#include "graph/passes/late_tensors.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t widest = 128;            // the first product's K, and the second's columns
constexpr std::int64_t short_row = 512;         // for which one launch beats three, however few blocks it has
constexpr std::int64_t block_rows = 64;         // about, on any device
constexpr std::int64_t fewest_rows_on_cpu = 6;  // whose vectors run along them

Exprs loads_of(const Tensor& tensor, const Expr& expr) {
  Exprs loads = find_all(expr, Kind::load);
  std::erase_if(loads, [&](const Expr& load) { return load->tensor != &tensor; });
  return loads;
}

// Finds exp(score - shift) * factor, where the shift follows from the row's greatest score, and the factor from that
// and the sum of such terms. PyTorch's older exporter then turns NaN into 0. Gives the score, or null.
Expr take_softmax(Chain& chain, Expr weight, const Expr& k) {
  const Exprs reductions = find_all(weight, Kind::reduce);
  Exprs terms;
  for (const Expr& reduction : reductions) {
    const Exprs bound = bound_axes(reduction);
    if (bound.size() != 1 || depends_on(reduction, k) || extent_of(bound[0]) != extent_of(k)) return nullptr;
    terms.push_back(substitute(with_arguments(reduction->operands[0], reductions, 1), bound, {k}));
  }
  weight = with_arguments(weight, reductions, 1);
  const bool drops_nan = weight->kind == Kind::select && known_number(weight->operands[1]) == 0 &&
                         same(weight->operands[0], call(Function::not_equal, weight->operands[2], weight->operands[2]));
  if (drops_nan) weight = Expr(weight->operands[2]);
  if (terms.size() != 2 || reductions[0]->function != Function::maximum || reductions[1]->function != Function::add ||
      !applies(terms[1], Function::exp) || !applies(terms[1]->operands[0], Function::subtract) ||
      !same(terms[1]->operands[0]->operands[0], terms[0]) || !applies(weight, Function::multiply) ||
      !same(weight->operands[0], terms[1]))
    return nullptr;
  const auto [shift, factor] = std::pair(terms[1]->operands[0]->operands[1], weight->operands[1]);
  if (depends_on(shift, k) || depends_on(factor, k)) return nullptr;
  const auto [peak, sum] = std::pair(argument(1, DType::float32), argument(2, DType::float32));
  const Expr lowest = number(std::numeric_limits<float>::lowest(), DType::float32);
  const Expr correction = call(Function::exp, call(Function::maximum, peak, lowest) - shift);
  const Expr scale = correction * replaced(factor, sum, sum * correction);
  const Expr total = argument(0, DType::float32) * scale;
  chain.normalized = drops_nan ? select(call(Function::equal, scale, scale), total, number(0, DType::float32)) : total;
  return terms[0];
}

// Fails unless the scores' product has the second's rows, and its K for columns.
bool take_first_product(Chain& chain, const Expr& score, const Product& second) {
  const Exprs sums = find_all(score, Kind::reduce);
  if (sums.size() != 1 || sums[0]->dtype != DType::float32 || !is_sum_of_products(sums[0])) return false;
  Exprs factors = sums[0]->operands[0]->operands;
  if (depends_on(factors[0], second.k[0])) std::swap(factors[0], factors[1]);
  chain.first = {factors[0], factors[1],         static_cast<DType>(sums[0]->first()), second.batch, second.rows,
                 second.k,   bound_axes(sums[0])};
  chain.score = with_arguments(score, sums);
  return !depends_on(factors[0], second.k[0]) && std::ranges::none_of(factors, &Node::is_constant) &&
         std::ranges::none_of(second.rows, std::bind_front(depends_on, factors[1])) &&
         count_of(chain.first.k).most() <= widest;
}

class Chainer {
 public:
  Chainer(const Graph& graph, const std::vector<Group>& groups, const Settings& settings) : settings_(&settings) {
    for (Tensor* output : graph.outputs) ++users_[output];
    for (Tensor* tensor : graph.tensors) {
      for (Tensor* source : tensor->sources()) ++users_[source];
    }
    for (const Group& group : groups) groups_[group.result] = &group;
  }

  // Gives the tensors that are no longer stored.
  std::vector<Tensor*> join(Group& group) {
    if (!group.product || !pays(*group.product)) return {};
    Product& second = *group.product;
    const Size count = count_of(second.batch + second.rows + second.k);
    const auto may_vanish = [&](Tensor* tensor) {
      return groups_.contains(tensor) && users_[tensor] == 1 && tensor->count().hint() == count.hint() &&
             tensor->body->dtype == DType::float32;
    };
    Tensor* weights = second.a->tensor;
    if (!may_vanish(weights) || !loads_of(*weights, second.b).empty() || !loads_of(*weights, group.body).empty())
      return {};
    const bool is_direct = groups_.at(weights)->product.has_value();
    for (Tensor* scores : is_direct ? std::vector{weights} : weights->sources()) {
      if (!may_vanish(scores) || !groups_.at(scores)->product) continue;
      Chain chain;
      Expr score = is_direct ? second.a : with_body_of(*weights, second.a);
      if (!find_all(score, Kind::reduce).empty()) score = take_softmax(chain, score, second.k[0]);
      if (!score || loads_of(*scores, score).size() != 1 ||
          (chain.normalized && !loads_of(*scores, chain.normalized).empty()) ||
          !take_first_product(chain, with_body_of(*scores, score), second) || !can_share_rows(chain, second))
        continue;
      group.chain = std::move(chain);
      second.a = argument(0, DType::float32);
      return is_direct ? std::vector{weights} : std::vector{weights, scores};
    }
    return {};
  }

 private:
  [[nodiscard]] bool pays(const Product& second) const {
    if (has_codes(second) || second.k.size() != 1 || second.b->is_constant || count_of(second.columns).most() > widest)
      return false;
    if (settings_->is_for_cpu()) return count_of(second.rows).most() >= fewest_rows_on_cpu;
    const std::int64_t split = most_split_on(settings_->facts().target);
    const std::int64_t tiles = count_of(second.batch).most() * ceil_div(count_of(second.rows).most(), block_rows);
    return count_of(second.k).hint() <= short_row * split || 2 * tiles * split >= settings_->facts().processors;
  }

  // On a GPU a softmax needs each thread to hold the same rows of both products, and those depend on their types.
  [[nodiscard]] bool can_share_rows(const Chain& chain, const Product& second) const {
    return settings_->is_for_cpu() || !chain.normalized ||
           operand_type(chain.first, *settings_) == operand_type(second, *settings_);
  }

  const Settings* settings_;
  std::map<Tensor*, int> users_;
  std::map<Tensor*, const Group*> groups_;
};

// A CPU's vectors run along the rows, so a mask that differs between them is copied with those innermost, once for all
// layers.
void transpose_masks(Graph& graph, std::vector<Group>& groups) {
  std::map<Key, Tensor*> copies;
  for (std::size_t i = 0, count = groups.size(); i < count; ++i) {
    if (!groups[i].chain) continue;
    const Product first = groups[i].chain->first;
    Tensor& result = *groups[i].result;
    for (const Expr& load : find_all(groups[i].chain->score, Kind::load)) {
      const auto is_used = std::bind_front(depends_on, load);
      if (std::ranges::none_of(first.rows, is_used) || std::ranges::none_of(first.columns, is_used)) continue;
      Exprs axes;
      std::ranges::copy_if(first.batch + first.columns + first.rows, std::back_inserter(axes), is_used);
      Tensor*& copy = copies[substitute(load, axes, axes_of(extents_of(axes)))->key];
      if (copy == nullptr)
        copy = stored_before(result, cast(load, load->dtype == DType::boolean ? DType::float32 : load->dtype), axes,
                             graph, groups)
                   ->tensor;
      groups[i].chain->score = replaced(groups[i].chain->score, load, cast((*copy)(axes), load->dtype));
      result.parts.push_back(copy);
    }
  }
}

}  // namespace

void chain_products(Graph& graph, std::vector<Group>& groups, const Settings& settings) {
  Chainer chainer(graph, groups, settings);
  std::set<Tensor*> gone;
  for (Group& group : groups) {
    for (Tensor* tensor : chainer.join(group)) {
      group.result->body = with_body_of(*tensor, group.result->body);
      group.result->operators.insert(tensor->operators.begin(), tensor->operators.end());
      gone.insert(tensor);
    }
  }
  std::erase_if(groups, [&](const Group& group) { return gone.contains(group.result); });
  std::erase_if(graph.tensors, [&](Tensor* tensor) { return gone.contains(tensor); });
  if (settings.is_for_cpu()) transpose_masks(graph, groups);
}

}  // namespace bitlathe::graph
