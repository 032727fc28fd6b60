// A recurrent operator becomes three: one prepares all steps at once, a Scan runs its cell, and one arranges the
// results.
#include <algorithm>
#include <span>

#include "graph/onnx/rules/attention.hpp"

namespace bitlathe::graph::onnx {
namespace {

// `#before` gives the states and then what is scanned. The cell gets a step of those and then the inputs at `shared`,
// and gives the states and then what is gathered. `#after` gets the node's inputs, and then those.
struct Recurrence {
  std::size_t inputs;
  std::size_t states;
  std::size_t scanned;
  std::size_t gathered;
  std::vector<std::size_t> shared = {};

  std::vector<Node> operator()(Node node) const {
    node.inputs.resize(inputs);
    const auto names = [&](std::string_view role, std::size_t count) {
      std::vector<std::string> all;
      while (all.size() < count) all.push_back(text("{}#{} {}", join(node.outputs, " "), role, all.size()));
      return all;
    };
    const auto part = [&](std::string_view suffix, std::vector<std::string> from, std::vector<std::string> to) {
      return Node{
          text("{}#{}", node.type, suffix), std::move(from), std::move(to), node.attributes, node.name, node.opset};
    };
    Node cell = part("cell", names("step", states + scanned), names("next", states + gathered));
    const auto body = std::make_shared<Body>();
    for (const std::string& name : cell.inputs) body->inputs.push_back({name});
    for (const std::string& name : cell.outputs) body->outputs.push_back({name});
    for (const std::size_t position : shared) cell.inputs.push_back(node.inputs[position]);
    body->nodes = {cell};
    Node scan{"Scan", names("all", states + scanned), names("last", states + gathered), {}, node.name, newest_opset};
    scan.attributes = {{"num_scan_inputs", attribute_of({"", static_cast<std::int64_t>(scanned)})}};
    scan.attributes["body"].body = body;
    return {part("before", node.inputs, scan.inputs), scan,
            part("after", spliced(scan.outputs, 0, 0, node.inputs), node.outputs)};
  }
};

Tensor& zeros_of(Graph& graph, DType dtype, const Sizes& shape) {
  return graph.compute(dtype, shape, [](const Exprs&) { return whole(0); });
}

// A Scan with no turn cannot tell its results' shapes. So it takes one step of zeros, which changes no state.
std::vector<Tensor*> with_a_step(Graph& graph, std::vector<Tensor*> all, int states) {
  for (Tensor*& scanned : std::span(all).subspan(states)) {
    if (scanned->shape[0] == 0) scanned = &zeros_of(graph, scanned->dtype, with_item(scanned->shape, 0, 1));
  }
  return all;
}

Tensor& without_added_step(Graph& graph, Tensor& gathered, const Size& steps) {
  return steps == 0 ? part_of(graph, gathered, 0, 0, 0) : gathered;
}

// What RNN, GRU and LSTM have in common. A state is [directions, batch, hidden], and the steps of a direction are in
// its own order.
class Layer {
 public:
  enum Input : std::uint8_t { x, w, r, bias, lengths, first_state };

  explicit Layer(Operator& op)
      : op_(&op),
        gates_(op.node.type.starts_with("LSTM")  ? 4
               : op.node.type.starts_with("GRU") ? 3
                                                 : 1),
        directions_(op.word("direction", "forward") == "bidirectional" ? 2 : 1),
        has_batch_first_(op.flag("layout")) {}

  Results before() {
    Operator& op = *op_;
    op.need_rank(x, 3);
    op.need_rank(r, 3);
    const Size hidden = op[r].shape[2];
    const Sizes shape{steps(), directions_, op[x].shape[has_batch_first_ ? 0 : 1], gates_ * hidden};
    op.need_shape(w, {directions_, shape[3], op[x].shape[2]});
    op.need_shape(r, {directions_, shape[3], hidden});
    if (op.has(bias)) op.need_shape(bias, {directions_, 2 * shape[3]});
    if (op.has(lengths)) op.need_shape(lengths, {shape[2]});
    if (op.has(lengths)) check_lengths(op, lengths, steps());
    std::vector<Tensor*> results;
    for (int i = first_state; i < first_state + states(); ++i) {
      const Sizes state{directions_, shape[2], hidden};
      if (op.has(i)) op.need_shape(i, has_batch_first_ ? Sizes{state[1], state[0], hidden} : state);
      results.push_back(op.has(i) ? &in_layout(op[i]) : &zeros_of(op.graph, op[x].dtype, state));
    }
    Tensor& sums = einsum(op.graph, has_batch_first_ ? "btk,dgk->tdbg" : "tbk,dgk->tdbg", {&op[x], &op[w]});
    results.push_back(&op.graph.compute(value_type(sums.dtype), shape, [&](const Exprs& at) {
      const Expr sum = sums(with_item(at, 0, in_order(at)));
      return op.has(bias) ? sum + op[bias]({at[1], at[3]}) : sum;
    }));
    results.push_back(
        &op.graph.compute(DType::boolean, {shape[0], 1, shape[2], 1}, std::bind_front(&Layer::is_real, this)));
    return with_a_step(op.graph, results, states());
  }

  // Its inputs are the states, the step's sums, whether the step is real, and then R, B and an LSTM's peepholes.
  Results cell() {
    Operator& op = *op_;
    std::vector<Tensor*> next = gates_ == 4   ? lstm()
                                : gates_ == 3 ? std::vector{&gru()}
                                              : std::vector{&activated(0, plus(op[1], recurrent(op[0], 0, 1)))};
    for (int i = 0; i < states(); ++i) {
      next[i] = &op.graph.map(op[i].dtype, {&op[states() + 1], next[i], &op[i]},
                              [](const Exprs& given) { return select(given[0], given[1], given[2]); });
    }
    next.push_back(next[0]);
    return next;
  }

  Results after() {
    Operator& op = *op_;
    Tensor& steps = without_added_step(op.graph, *op.inputs.back(), this->steps());
    const Sizes& all = steps.shape;
    std::vector results{
        &op.graph.compute(steps.dtype, has_batch_first_ ? Sizes{all[2], all[0], all[1], all[3]} : all, [&](Exprs at) {
          if (has_batch_first_) at = {at[1], at[2], at[0], at[3]};
          return select(is_real(at), steps(with_item(at, 0, in_order(at))), zero_of(steps));
        })};
    for (int i = 0; i < states(); ++i) results.push_back(&in_layout(*op.inputs.end()[i - states() - 1]));
    return results;
  }

 private:
  [[nodiscard]] int states() const { return gates_ == 4 ? 2 : 1; }
  [[nodiscard]] Size steps() const { return (*op_)[x].shape[has_batch_first_ ? 1 : 0]; }

  Tensor& in_layout(Tensor& state) const {
    return has_batch_first_ ? op_->apply("Transpose", {&state}, {{"perm", Shape{1, 0, 2}}}) : state;
  }

  // These take a step, a direction and a batch.
  [[nodiscard]] Expr is_real(const Exprs& at) const {
    return op_->has(lengths) ? less(at[0], wide((*op_)[lengths]({at[2]}))) : truth(true);
  }

  [[nodiscard]] Expr in_order(const Exprs& at) const {
    if (op_->word("direction", "forward") == "forward") return at[0];
    const Expr backwards = (op_->has(lengths) ? wide((*op_)[lengths]({at[2]})) : whole(steps())) - at[0] - 1;
    return nearest_inside(directions_ == 1 ? backwards : select(inside(at[1], 1), at[0], backwards), steps());
  }

  Tensor& plus(Tensor& a, Tensor& b) const { return op_->apply("Add", {&a, &b}); }
  Tensor& times(Tensor& a, Tensor& b) const { return op_->apply("Mul", {&a, &b}); }

  Tensor& gates_of(Tensor& all, int axis, int first, int count = 1) const {
    const Size hidden = (*op_)[0].shape[2];
    return part_of(op_->graph, all, axis, hidden * first, hidden * count);
  }

  // With its bias.
  Tensor& recurrent(Tensor& state, int first, int count) const {
    Operator& op = *op_;
    Tensor& sums = einsum(op.graph, "dbk,dgk->dbg",
                          {&converted(op.graph, state, op[0].dtype), &gates_of(op[states() + 2], 1, first, count)});
    Tensor* added = op.has(states() + 3) ? &gates_of(op[states() + 3], 1, gates_ + first, count) : nullptr;
    return op.graph.compute(value_type(sums.dtype), sums.shape, [&](const Exprs& at) {
      return added != nullptr ? sums(at) + (*added)({at[0], at[2]}) : sums(at);
    });
  }

  // Only the functions that have an alpha or a beta take one from the lists.
  Tensor& function_of(std::size_t number, Tensor& given) const {
    static const std::map<std::string, std::tuple<std::string_view, bool, bool>> functions{
        {"relu", {"Relu", false, false}},
        {"tanh", {"Tanh", false, false}},
        {"sigmoid", {"Sigmoid", false, false}},
        {"softsign", {"Softsign", false, false}},
        {"softplus", {"Softplus", false, false}},
        {"leakyrelu", {"LeakyRelu", true, false}},
        {"elu", {"Elu", true, false}},
        {"thresholdedrelu", {"ThresholdedRelu", true, false}},
        {"hardsigmoid", {"HardSigmoid", true, true}}};
    const Attribute* names = op_->find("activations");
    if (names == nullptr) return op_->apply(gates_ > 1 && number % (gates_ - 1) == 0 ? "Sigmoid" : "Tanh", {&given});
    if (number >= names->words.size()) throw value_error("it has too few activations");
    std::array<std::size_t, 2> taken{};
    for (std::size_t i = 0;; ++i) {
      const auto found = functions.find(normalized(names->words[i]));
      if (found == functions.end()) throw type_error("the activation {} is not supported", names->words[i]);
      const auto [type, has_alpha, has_beta] = found->second;
      std::vector<Setting> settings;
      for (const auto& [name, is_taken, next] :
           {std::tuple("alpha", has_alpha, &taken[0]), {"beta", has_beta, &taken[1]}}) {
        const Attribute* list = op_->find(text("activation_{}", name));
        if (is_taken && list != nullptr && *next < list->reals.size())
          settings.push_back({name, list->reals[(*next)++]});
      }
      if (i == number) return op_->apply(type, {&given}, settings);
    }
  }

  Tensor& activated(int function, Tensor& sums, bool is_clipped = true) const {
    const double bound = op_->real("clip", infinity);
    Tensor& given = !is_clipped || bound == infinity
                        ? sums
                        : mapped(op_->graph, sums, [&](const Expr& sum) { return between(sum, -bound, bound); });
    Tensor& first = function_of(function, given);
    if (directions_ == 1 || op_->find("activations") == nullptr) return first;
    Tensor& second = function_of(std::max(gates_ - 1, 1) + function, given);
    return op_->graph.compute(first.dtype, first.shape,
                              [&](const Exprs& at) { return select(inside(at[0], 1), first(at), second(at)); });
  }

  Tensor& gru() const {
    Operator& op = *op_;
    Tensor& gates = activated(0, plus(gates_of(op[1], 2, 0, 2), recurrent(op[0], 0, 2)));
    Tensor& reset = gates_of(gates, 2, 1);
    Tensor& past =
        op.flag("linear_before_reset") ? times(reset, recurrent(op[0], 2, 1)) : recurrent(times(reset, op[0]), 2, 1);
    return op.graph.map(
        gates.dtype, {&gates_of(gates, 2, 0), &activated(1, plus(gates_of(op[1], 2, 2), past)), &op[0]},
        [](const Exprs& given) { return (like(given[0], 1) - given[0]) * given[1] + given[0] * given[2]; });
  }

  // The gates are in the order input, output, forget, cell.
  [[nodiscard]] std::vector<Tensor*> lstm() const {
    Operator& op = *op_;
    Tensor& sums = plus(op[2], recurrent(op[0], 0, 4));
    const auto gate = [&](int number, Tensor& memory) -> Tensor& {
      if (!op.has(6)) return activated(0, gates_of(sums, 2, number));
      Tensor& peephole = op.graph.reshape(gates_of(op[6], 1, number), {directions_, 1, op[0].shape[2]});
      return activated(0, plus(gates_of(sums, 2, number), times(memory, peephole)));
    };
    Tensor& input = gate(0, op[1]);
    Tensor& forget = op.flag("input_forget") ? mapped(op.graph, input, [](const Expr& i) { return like(i, 1) - i; })
                                             : gate(2, op[1]);
    Tensor& memory = plus(times(forget, op[1]), times(input, activated(1, gates_of(sums, 2, 3))));
    return {&times(gate(1, memory), activated(2, memory, false)), &memory};
  }

  Operator* op_;
  int gates_;
  std::int64_t directions_;
  bool has_batch_first_;
};

// Its inputs are codes of [directions, K, gates], and scales and zero points for each direction or each of its gates.
Results decoded_gates(Operator& op) {
  op.need_rank(0, 3);
  const Sizes& codes = op[0].shape;
  const auto fits = [&](int table) {
    return op.has(table) && (op[table].shape == Sizes{codes[0]} || op[table].shape == Sizes{codes[0], codes[2]});
  };
  if (!fits(1) || !fits(2))
    throw value_error("weights of {} need scales and zero points of [{}] or [{}, {}]", bracketed(codes), codes[0],
                      codes[0], codes[2]);
  return op.graph.compute(DType::float32, {codes[0], codes[2], codes[1]}, [&](const Exprs& at) {
    const auto entry = [&](Tensor& table) { return real(table({at.begin(), at.begin() + table.rank()})); };
    return (real(op[0]({at[0], at[2], at[1]})) - entry(op[2])) * entry(op[1]);
  });
}

// An LSTM on the decoded weights, whose scales and zero points follow its own inputs.
std::vector<Node> quantized_lstm(Node node) {
  constexpr std::size_t own_inputs = 8;
  node.inputs.resize(own_inputs + 4);
  std::vector<Node> all;
  for (const std::size_t matrix : {Layer::w, Layer::r}) {
    const std::size_t scale = own_inputs + 2 * (matrix - Layer::w);
    const std::string decoded = text("{}#weights {}", join(node.outputs, " "), matrix);
    const std::vector from{std::exchange(node.inputs[matrix], decoded), node.inputs[scale], node.inputs[scale + 1]};
    all.push_back({node.type + "#weights", from, {decoded}, {}, node.name, node.opset});
  }
  std::tie(node.type, node.opset) = std::pair("LSTM", newest_opset);
  std::ranges::move(rules().at("LSTM").expand(std::move(node)), std::back_inserter(all));
  return all;
}

// A step has queries, keys, values, decays and rates, each [batch, heads, size] in float32.
Results linear_attention_before(Operator& op) {
  Graph& graph = op.graph;
  const std::string rule = op.word("update_rule", "gated_delta");
  if (op.has(4) != rule.starts_with("gated") || op.has(5) != rule.ends_with("delta"))
    throw value_error("its decay and its beta do not fit the rule '{}'", rule);
  const std::int64_t heads = op.integer("v_num_heads", 0) > 0 ? op.integer("v_num_heads") : op.integer("kv_num_heads");
  const auto steps = [&](int position, std::int64_t count, std::int64_t wanted) {
    op.need_rank(position, 3);
    Tensor& x = split_heads(graph, op[position], count);
    if (wanted % count != 0) throw value_error("{} heads cannot serve {}", count, wanted);
    return &graph.compute(DType::float32, {x.shape[2], x.shape[0], wanted, x.shape[3]},
                          [&](const Exprs& at) { return x({at[1], quotient(at[2], wanted / count), at[0], at[3]}); });
  };
  std::vector all{steps(0, op.integer("q_num_heads"), std::max(op.integer("q_num_heads"), heads)),
                  steps(1, op.integer("kv_num_heads"), heads), steps(2, heads, heads)};
  Tensor* none = &zeros_of(graph, DType::float32, {all[0]->shape[0], 1, 1, 1});
  all.push_back(op.has(4) ? steps(4, heads, heads) : none);
  all.push_back(op.has(5) ? steps(5, op[5].rank() == 3 && op[5].shape[2] == 1 ? 1 : heads, heads) : none);
  const Sizes state{all[1]->shape[1], heads, all[1]->shape[3], all[2]->shape[3]};
  if (op.has(3)) op.need_shape(3, state);
  return spliced(with_a_step(graph, all, 0), 0, 0,
                 {op.has(3) ? &converted(graph, op[3], DType::float32) : &zeros_of(graph, DType::float32, state)});
}

Results linear_attention_cell(Operator& op) {
  Graph& graph = op.graph;
  const std::string rule = op.word("update_rule", "gated_delta");
  Tensor& decay = graph.reshape(mapped(graph, op[4], exp_of), spliced(op[4].shape, 3, 3, {1}));
  Tensor& past = rule.starts_with("gated") ? op.apply("Mul", {&op[0], &decay}) : op[0];
  Tensor* value = &op[3];
  if (rule.ends_with("delta"))
    value = &op.apply("Mul", {&op[5], &op.apply("Sub", {value, &einsum(graph, "bhk,bhkv->bhv", {&op[2], &past})})});
  Tensor& state = op.apply("Add", {&past, &einsum(graph, "bhk,bhv->bhkv", {&op[2], value})});
  const Sizes& q = op[1].shape;
  Tensor& mixed = mix(graph, graph.reshape(op[1], {q[0], q[1], 1, q[2]}), state);
  const Expr scale = op.real("scale", 0) != 0 ? real(op.real("scale", 0)) : inverse(sqrt_of(real(whole(q[2]))));
  return std::vector{&state, &mapped(graph, mixed, [&](const Expr& x) { return x * scale; })};
}

Results linear_attention_after(Operator& op) {
  Tensor& gathered = without_added_step(op.graph, op[7], op[0].shape[1]);
  Tensor& steps = op.apply("Transpose", {&gathered}, {{"perm", Shape{1, 0, 2, 3, 4}}});
  Tensor& merged = op.graph.reshape(steps, {steps.shape[0], steps.shape[1], steps.shape[2] * steps.shape[4]});
  return std::vector{&converted(op.graph, merged, op[0].dtype),
                     &converted(op.graph, op[6], op[op.has(3) ? 3 : 0].dtype)};
}

}  // namespace

std::vector<Rule> recurrent_rules() {
  constexpr std::string_view layer =
      "activation_alpha activation_beta activations clip direction=forward|reverse|bidirectional hidden_size "
      "input_forget layout linear_before_reset";
  constexpr std::string_view linear =
      "chunk_size kv_num_heads q_num_heads scale update_rule=linear|gated|delta|gated_delta v_num_heads";
  std::vector<Rule> all{{"RNN", {}, {}, Recurrence{6, 1, 2, 1, {Layer::r, Layer::bias}}},
                        {"GRU", {}, {}, Recurrence{6, 1, 2, 1, {Layer::r, Layer::bias}}},
                        {"LSTM", {}, {}, Recurrence{8, 2, 2, 1, {Layer::r, Layer::bias, 7}}},
                        {"com.microsoft.DynamicQuantizeLSTM", {}, {}, quantized_lstm},
                        {"com.microsoft.DynamicQuantizeLSTM#weights", "", decoded_gates},
                        {"LinearAttention", {}, {}, Recurrence{6, 1, 5, 1}},
                        {"LinearAttention#before", linear, linear_attention_before},
                        {"LinearAttention#cell", linear, linear_attention_cell},
                        {"LinearAttention#after", linear, linear_attention_after}};
  for (const char* type : {"RNN#before", "GRU#before", "LSTM#before"})
    all.push_back({type, layer, [](Operator& op) { return Layer(op).before(); }});
  for (const char* type : {"RNN#cell", "GRU#cell", "LSTM#cell"})
    all.push_back({type, layer, [](Operator& op) { return Layer(op).cell(); }});
  for (const char* type : {"RNN#after", "GRU#after", "LSTM#after"})
    all.push_back({type, layer, [](Operator& op) { return Layer(op).after(); }});
  return all;
}

}  // namespace bitlathe::graph::onnx
