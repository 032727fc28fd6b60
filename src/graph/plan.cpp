#include "graph/plan.hpp"

#include <algorithm>
#include <set>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "graph/arena.hpp"
#include "graph/emit/kernels.hpp"
#include "graph/fold.hpp"
#include "ops/matmul/matmul.hpp"
#include "runtime/arrays.hpp"
#include "weights/decoding.hpp"
#include "weights/residency.hpp"

namespace bitlathe::graph {
namespace {

using Role = Tensor::Role;

constexpr std::int64_t most_on_gpu = (std::int64_t{1} << 31) - (1 << 16);  // elements; its kernels count in int32

// Whether a copy takes other steps through what it reads than through what it writes.
bool changes_order(const Group& group) {
  return !group.body->is_constant &&
         !std::ranges::is_sorted(group.loops, std::greater(), std::bind_front(step_in_memory, flattened(group.body)));
}

std::pair<const char*, decltype(&loops_kernel)> kernel_for(const Group& group, bool on_cpu) {
  if (group.chain) return {"chain", on_cpu ? cpu_chain_kernel : gpu_chain_kernel};
  if (group.product) return {"product", on_cpu ? cpu_product_kernel : gpu_product_kernel};
  return {group.body->kind == Kind::load && is_view(group.body) ? "copy" : "loops", loops_kernel};
}

// Part of a tensor's memory.
struct Window {
  Tensor* tensor;
  Shape shape;
  Shape strides;
  std::int64_t offset = 0;  // from the tensor's first element
};

class Planner {
 public:
  Planner(Graph& graph, const Settings& settings, Shared& shared)
      : graph_(&graph),
        settings_(&settings),
        device_(settings.device),
        on_cpu_(settings.facts().target.family == Family::cpu),
        shared_(&shared) {}

  Plan run() {
    Tensor* faults = gather_faults();
    choose_library(*graph_, *settings_);
    fuse(*graph_, *settings_);
    fuse_epilogues(*graph_, *settings_);
    place_parts(*graph_);
    std::vector<Group> groups;
    for (Tensor* tensor : graph_->tensors) {
      if (tensor->body && !tensor->is_constant)
        fold_factors(groups.emplace_back(classify(*graph_, *tensor, tensor->body)), *settings_);
    }
    choose_storage(*graph_, groups, *settings_);
    propagate_layouts(*graph_, groups, *settings_);
    chain_products(*graph_, groups, *settings_);
    for (const Group& group : groups) groups_[group.result] = &group;
    order_steps();
    plan_memory();
    for (Tensor* input : graph_->inputs) {
      const bool is_array = input->role == Role::input && places_.contains(input);
      plan_.inputs.push_back(is_array ? view_of({input, input->shape, input->strides}) : ArrayView{});
      plan_.weights.push_back(given_weights_[input] = std::make_shared<std::optional<Weight>>());
    }
    for (Tensor* tensor : results_) add_step(*tensor);
    for (Tensor* output : graph_->outputs) plan_.outputs.push_back(view_of({output, output->shape, output->strides}));
    if (faults != nullptr) {
      plan_.faults = plan_.outputs.back();
      plan_.outputs.pop_back();
    }
    if (device_ != nullptr) bind_steps();
    return std::move(plan_);
  }

 private:
  // Those of all checks become one more output.
  Tensor* gather_faults() {
    std::vector<Tensor*> parts;
    for (const IndexCheck& check : graph_->index_checks) {
      parts.push_back(check.faults);
      plan_.checked.insert(plan_.checked.end(), check.faults->count(), check.name);
    }
    if (parts.empty()) return nullptr;
    Tensor& all = parts.size() > 1 ? graph_->join(parts, 0) : graph_->stored(*parts[0]);
    for (Tensor* part : parts.size() > 1 ? all.parts : std::vector{&all}) part->name = "the check of indices";
    return graph_->outputs.emplace_back(&all);
  }

  // The library's matmul takes any strides, so its x and its residual need no copy if they are matrices already.
  void order_steps() {
    std::set<Tensor*> loaded;
    for (Tensor* tensor : graph_->tensors) {
      if (tensor->body && !tensor->is_constant)
        std::ranges::copy(tensor->sources(), std::inserter(loaded, loaded.end()));
      if (tensor->role != Role::product) continue;
      for (Tensor* x : {tensor->parts[0], tensor->epilogue.residual}) {
        if (x == nullptr || !x->body) continue;
        const Expr body = flattened(x->body);
        const auto strides = body->kind == Kind::load ? linear_in(body->operands[0], axes_of(x->shape)) : std::nullopt;
        if (strides) matrices_.insert({x, {body->tensor, x->shape, {(*strides)[0], (*strides)[1]}, strides->back()}});
      }
    }
    std::ranges::copy_if(graph_->tensors, std::back_inserter(results_), [&](Tensor* tensor) {
      return tensor->role == Role::weight
                 ? loaded.contains(tensor)
                 : tensor->role == Role::product || (groups_.contains(tensor) && !matrices_.contains(tensor));
    });
  }

  [[nodiscard]] Window matrix_of(Tensor& x) const {
    return matrices_.contains(&x) ? matrices_.at(&x) : Window{&x, x.shape, x.strides};
  }

  [[nodiscard]] std::vector<Tensor*> reads_of(Tensor& result) const {
    std::vector<Tensor*> sources = result.sources();
    if (result.role != Role::product) return sources;
    std::erase(sources, result.parts[1]);
    for (Tensor*& source : sources) source = matrix_of(*source).tensor;
    return sources;
  }

  void plan_memory() {
    std::vector<LiveRange> live_ranges;
    std::map<Tensor*, std::size_t> numbers;
    const auto use = [&](Tensor& tensor, int step) {
      Tensor& root = root_of(tensor);
      if (!on_cpu_ && root.count() > most_on_gpu)
        throw value_error("a tensor of shape {} is too large for a GPU's kernels, which count to 2^31",
                          bracketed(root.shape));
      if (root.is_constant) return;
      if (numbers.try_emplace(&root, live_ranges.size()).second)
        live_ranges.push_back({root.count() * size_of(root.storage), root.role == Role::input ? 0 : step, step});
      live_ranges[numbers[&root]].last = step;
    };
    for (int step = 0; step < std::ssize(results_); ++step) {
      use(*results_[step], step);
      for (Tensor* source : reads_of(*results_[step])) use(*source, step);
    }
    for (Tensor* output : graph_->outputs) use(*output, static_cast<int>(results_.size()));
    plan_.arena_size = place_live_ranges(live_ranges);
    if (device_ == nullptr) {
      shared_->arena = {Buffer(), unplaced_.workspace(DType::uint8, {plan_.arena_size}).data};
    } else if (!shared_->arena || plan_.arena_size > shared_->arena_size) {
      const std::int64_t size = std::max(plan_.arena_size, shared_->arena_size * 3 / 2);
      std::tie(shared_->arena, shared_->arena_size) = std::pair(device_->allocate(size), size);
    }
    plan_.held.push_back(shared_->arena);
    for (const auto& [root, number] : numbers)
      places_[root] = static_cast<std::byte*>(shared_->arena.get()) + live_ranges[number].offset;
  }

  std::byte* place_of_constant(Tensor& tensor) {
    if (device_ == nullptr) return static_cast<std::byte*>(unplaced_.workspace(tensor.storage, tensor.shape).data);
    const std::string key =
        text("{} {} {} {}", tensor.key.first, tensor.key.second, bracketed(tensor.strides), name_of(tensor.storage));
    Buffer buffer = shared_->constants[key].lock();
    if (!buffer) {
      Shape shape;
      Exprs index(tensor.rank());
      for (const int position : tensor.order) shape.push_back(tensor.shape[position]);
      for (std::size_t i = 0; i < shape.size(); ++i)
        index[tensor.order[i]] = axis(static_cast<std::int64_t>(i), shape[i]);
      const Expr values = tensor.body ? substitute(tensor.body, axes_of(tensor.shape), index) : tensor(index);
      shared_->constants[key] = buffer = device_->allocate(tensor.count() * size_of(tensor.storage));
      const Array folded = fold(values, shape, tensor.storage, on_cpu_ ? buffer.get() : nullptr);
      if (folded.memory) device_->upload(buffer.get(), folded.view.data, bytes_of(folded.view), nullptr);
    }
    return static_cast<std::byte*>(plan_.held.emplace_back(buffer).get());
  }

  ArrayView view_of(const Window& window) {
    Tensor& tensor = *window.tensor;
    std::byte* first = tensor.is_constant ? place_of_constant(tensor) : places_.at(&root_of(tensor));
    return {first + (tensor.offset + window.offset) * size_of(tensor.storage), tensor.storage, window.shape,
            window.strides, (device_ != nullptr ? device_->facts : settings_->facts()).memory};
  }

  std::shared_ptr<Weight> weight_of(const Tensor& tensor) {
    std::shared_ptr<Weight> weight = shared_->weights[tensor.key].lock();
    if (weight) return weight;
    const Weight on_host = tensor.pack();
    if (device_ == nullptr) plan_.packing.merge(packing_kernels(on_host.packed()));
    shared_->weights[tensor.key] = weight = std::make_shared<Weight>(
        device_ != nullptr ? on_host.to(device_->facts.name)
                           : described_for(settings_->facts(), source_of(on_host), on_host.shape()));
    return weight;
  }

  // A Weight among the inputs is known only at each run.
  LaunchList with_weight(Tensor& tensor, const std::function<LaunchList(const Weight&)>& prepare) {
    LaunchList list;
    if (tensor.pack) {
      const std::shared_ptr<Weight> weight = weight_of(tensor);
      list = prepare(*weight);
      list.owners.push_back(weight);
    } else {
      list.add([prepare, given = given_weights_.at(&tensor)](std::span<const ArrayView> /*none*/, Stream stream) {
        run_once(**given, prepare(**given), stream);
      });
    }
    return list;
  }

  void add_generated(Step& step, const KernelText& kernel) {
    const Key form = key_of(text("{} {}", kernel.values.size(), kernel.form));
    auto& [values, open] =
        shared_->forms
            .try_emplace({form, counts_[form]++}, Shared::Form{kernel.values, std::vector<bool>(kernel.values.size())})
            .first->second;
    std::vector<Argument> arguments;
    for (Tensor* tensor : kernel.tensors) {
      const std::int64_t count = extent_of(DType::uint8, tensor->shape, tensor->strides).end;
      arguments.emplace_back(view_of({tensor, {count}, {1}}), tensor->is_constant);
    }
    for (std::size_t i = 0; i < values.size(); ++i) {
      open[i] = open[i] || values[i] != kernel.values[i];
      if (open[i]) arguments.emplace_back(kernel.values[i]);
    }
    if (!on_cpu_) arguments.emplace_back(std::ssize(plan_.steps) % 2);
    step.source = make_source("<model>", kernel.source(open));
    const Request request{"", "fused", {}, {step.source}, settings_->bundled};
    step.launches.launches.push_back(
        {*generated_.insert(std::make_shared<LazyKernel>(request)).first, std::move(arguments)});
  }

  void add_step(Tensor& result) {
    Step step{"dequantize", {}, result.name, result.storage, result.shape, result.order};
    for (const auto& [position, type] : result.operators) step.operators.push_back(type);
    for (Tensor* source : reads_of(result)) {
      const std::vector<std::string>& writers = writers_[&root_of(*source)];
      if (source->role == Role::input) step.reads.push_back(source->name);
      step.reads.insert(step.reads.end(), writers.begin(), writers.end());
    }
    writers_[&root_of(result)].push_back(std::to_string(plan_.steps.size() + 1));
    const ArrayView y = view_of({&result, result.shape, result.strides});
    if (result.role == Role::weight) {
      step.launches = with_weight(result, [y](const Weight& w) { return dequantize_launches(w, y); });
    } else if (result.role == Role::product) {
      const ArrayView x = view_of(matrix_of(*result.parts[0]));
      std::tie(step.kind, step.sizes) =
          std::pair("library", Shape{1, x.shape[0], result.parts[1]->shape[0], x.shape[1]});
      const auto& [bias, residual, activation, gated] = result.epilogue;
      MatmulOptions options{.activation = activation, .gated = gated};
      if (bias != nullptr) options.bias = view_of({bias, bias->shape, {1}});
      if (residual != nullptr) options.residual = view_of(matrix_of(*residual));
      const ArrayView out = reshaped(y, {x.shape[0], step.sizes[2] / (gated ? 2 : 1)});
      step.launches = with_weight(*result.parts[1], [=, choose = settings_->choose](const Weight& w) {
        return matmul_launches(x, w, out, options, {choose});
      });
    } else {
      const Group& group = *groups_.at(&result);
      const auto& product = group.product;
      const auto [kind, write] = kernel_for(group, on_cpu_);
      step.kind = kind;
      step.converts = step.kind == "copy" && changes_order(group);
      if (product)
        step.sizes = {count_of(product->batch), count_of(product->rows), count_of(product->columns),
                      count_of(product->k)};
      const KernelText kernel = write(*graph_, group, *settings_);
      if (!on_cpu_ && kernel.largest_index > most_on_gpu)
        throw value_error("on the way to '{}' an index reaches {}, but a GPU's kernels count to 2^31", result.name,
                          kernel.largest_index);
      add_generated(step, kernel);
    }
    plan_.steps.push_back(std::move(step));
  }

  void bind_steps() {
    load_all(*device_, plan_.kernels_to_load());
    for (Step& step : plan_.steps) step.run = bound_to(*device_, std::exchange(step.launches, {}));
    for (const auto& kernel : generated_) plan_.kernels.insert(&kernel->on(*device_));
  }

  Graph* graph_;
  const Settings* settings_;
  Device* device_;
  bool on_cpu_;
  Shared* shared_;
  Plan plan_;
  std::vector<Tensor*> results_;  // of the steps
  std::map<Tensor*, const Group*> groups_;
  std::map<Tensor*, Window> matrices_;
  std::map<Tensor*, std::byte*> places_;
  std::map<Tensor*, std::shared_ptr<std::optional<Weight>>> given_weights_;
  std::map<Tensor*, std::vector<std::string>> writers_;
  std::map<Key, int> counts_;
  Kernels generated_;
  LaunchList unplaced_;  // gives addresses where there is no device
};

}  // namespace

Kernels Plan::kernels_to_load() const {
  Kernels all = packing;
  for (const Step& step : steps) all.merge(step.launches.kernels());
  return all;
}

void Plan::check_indices(Device& device, Stream stream) const {
  if (checked.empty()) return;
  std::vector<std::int32_t> found(checked.size());
  device.download(found.data(), faults.data, bytes_of(faults), stream);
  if (const auto first = std::ranges::find(found, 1); first != found.end()) {
    throw value_error("an index lies outside the tensor that it picks from, on the way to '{}'",
                      checked[first - found.begin()]);
  }
}

Plan make_plan(Graph& graph, const Settings& settings, Shared& shared) {
  std::erase_if(shared.constants, [](const auto& entry) { return entry.second.expired(); });
  return Planner(graph, settings, shared).run();
}

}  // namespace bitlathe::graph
