#include <algorithm>
#include <set>

#include "base/support/integers.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t widest = 128;           // the first product's K, and the second's columns
constexpr std::int64_t longest_on_cpu = 2048;  // row of scores; with longer ones a block has too few rows
constexpr std::int64_t short_row = 512;        // for which one launch beats three, however few blocks it has
constexpr std::int64_t block_rows = 64;        // about, on any device

Exprs loads_of(const Tensor& tensor, const Expr& expr) {
  Exprs loads = find_all(expr, Kind::load);
  std::erase_if(loads, [&](const Expr& load) { return load->tensor != &tensor; });
  return loads;
}

// Takes the reductions out of the weight. Fails unless each runs along the same row as `k`.
bool take_statistics(Chain& chain, const Expr& k) {
  const Exprs reductions = find_all(chain.weight, Kind::reduce);
  for (const Expr& reduction : reductions) {
    const Exprs bound = bound_axes(reduction);
    if (bound.size() != 1 || extent_of(bound[0]) != extent_of(k) || depends_on(reduction, k)) return false;
    const Expr term = with_arguments(reduction->operands[0], reductions, 1);
    chain.statistics.push_back({reduction->function, substitute(term, bound, {k})});
  }
  chain.weight = with_arguments(chain.weight, reductions, 1);
  return true;
}

// Takes the scores out of the weight and the statistics. Null unless all of them load the same one.
Expr take_score(Chain& chain, const Tensor& scores) {
  std::vector<Expr*> users{&chain.weight};
  for (Chain::Statistic& statistic : chain.statistics) users.push_back(&statistic.term);
  Exprs loads;
  for (Expr* user : users) {
    loads = loads + loads_of(scores, *user);
    *user = rewrite(*user, [&](const Expr& one) { return one->tensor == &scores ? argument(0, one->dtype) : nullptr; });
  }
  return !loads.empty() && std::ranges::all_of(loads, std::bind_front(same, loads[0])) ? loads[0] : nullptr;
}

// Fails unless the scores' product has the second's rows, and its K for columns.
bool take_first_product(Chain& chain, const Expr& score, const Product& second) {
  const Exprs sums = find_all(score, Kind::reduce);
  if (sums.size() != 1 || !is_sum_of_products(sums[0])) return false;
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
  Chainer(const Graph& graph, const std::vector<Group>& groups, const Settings& settings) : facts_(settings.facts()) {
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
      Chain chain{.weight = is_direct ? second.a : with_body_of(*weights, second.a)};
      if (!may_vanish(scores) || !groups_.at(scores)->product || !take_statistics(chain, second.k[0])) continue;
      const Expr score = take_score(chain, *scores);
      if (!score || !take_first_product(chain, with_body_of(*scores, score), second)) continue;
      group.chain = std::move(chain);
      second.a = argument(0, DType::float32);
      return is_direct ? std::vector{weights} : std::vector{weights, scores};
    }
    return {};
  }

 private:
  [[nodiscard]] bool pays(const Product& second) const {
    if (second.k.size() != 1 || second.b->is_constant || count_of(second.columns).most() > widest) return false;
    const Size length = count_of(second.k);
    const std::int64_t blocks = count_of(second.batch).most() * ceil_div(count_of(second.rows).most(), block_rows);
    return (length.hint() <= short_row || blocks >= facts_.processors) &&
           (facts_.target.family != Family::cpu || surely_at_most(length, longest_on_cpu));
  }

  Device::Facts facts_;
  std::map<Tensor*, int> users_;
  std::map<Tensor*, const Group*> groups_;
};

}  // namespace

void chain_products(Graph& graph, std::vector<Group>& groups, const Settings& settings) {
  if (!settings.fuses) return;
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
}

}  // namespace bitlathe::graph
