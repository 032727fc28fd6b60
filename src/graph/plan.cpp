#include "graph/plan.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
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

constexpr std::int64_t arena_slack = 4;  // bytes, for `may_read_past` in emit/cpu_products.cpp

// Whether a copy takes other steps through what it reads than through what it writes.
bool changes_order(const Group& group) {
  return !group.body->is_constant &&
         !std::ranges::is_sorted(group.loops, std::greater(), std::bind_front(step_in_memory, flattened(group.body)));
}

std::pair<const char*, decltype(&loops_kernel)> kernel_for(const Group& group, bool on_cpu) {
  if (group.combine) return {"scatter", scatter_kernel};
  if (group.chain) return {"chain", on_cpu ? cpu_chain_kernel : gpu_chain_kernel};
  if (group.product) return {"product", on_cpu ? cpu_product_kernel : gpu_product_kernel};
  if (group.result->body->kind == Kind::scatter) return {"scatter", loops_kernel};
  return {group.body->kind == Kind::load && is_view(group.body) ? "copy" : "loops", loops_kernel};
}

Size span_of(const Sizes& shape, const Sizes& strides) {
  if (std::ranges::count(shape, 0) > 0) return 0;
  return std::transform_reduce(shape.begin(), shape.end(), strides.begin(), Size(1), std::plus(),
                               [](const Size& extent, const Size& stride) { return (extent - 1) * stride; });
}

// A scatter's updates have a shape of their own, but go anywhere in their host.
const Sizes& shape_in_memory(const Tensor& tensor) {
  return tensor.host != nullptr && tensor.host->role == Role::updated ? tensor.host->shape : tensor.shape;
}

// Part of a tensor's memory.
struct Window {
  Tensor* tensor;
  Sizes shape;
  Sizes strides;
  Size offset = 0;  // from the tensor's first element
};

// An array that each run finds anew.
struct LateView {
  std::optional<std::size_t> base;
  Size offset;  // in bytes from that; without one, the address
  DType dtype;
  Sizes shape;
  Sizes strides;
  std::string memory;

  [[nodiscard]] ArrayView blank() const { return {nullptr, dtype, Shape(shape.size()), Shape(strides.size()), memory}; }

  void update(ArrayView& view, const Binding& binding) const {
    const std::intptr_t start = base ? std::bit_cast<std::intptr_t>(binding.bases[*base]) : 0;
    view.data = std::bit_cast<void*>(start + offset.at(binding.point));
    for (std::size_t axis = 0; axis < shape.size(); ++axis)
      std::tie(view.shape[axis], view.strides[axis]) =
          std::pair(shape[axis].at(binding.point), strides[axis].at(binding.point));
  }

  [[nodiscard]] ArrayView at(const Binding& binding) const {
    ArrayView view = blank();
    update(view, binding);
    return view;
  }
};

// Addresses for what is only planned: aligned, and far apart.
std::byte* nowhere(std::size_t number) { return std::bit_cast<std::byte*>((number + 1) << 44); }

class Planner {
 public:
  Planner(Graph& graph, const Settings& settings, Shared& shared)
      : graph_(&graph),
        settings_(&settings),
        device_(settings.device),
        on_cpu_(settings.facts().target.family == Family::cpu),
        shared_(&shared) {}

  Plan run() {
    gather_faults();
    multiply_codes(*graph_, *settings_);
    choose_library(*graph_, *settings_, shared_->rounded);
    prepare_convolutions(*graph_, *settings_);
    fuse(*graph_);
    fuse_epilogues(*graph_, *settings_);
    merge_projections(*graph_, *settings_);
    place_parts(*graph_);
    std::vector<Group> groups;
    for (Tensor* tensor : graph_->tensors) {
      if (tensor->body && !tensor->is_constant)
        fold_factors(groups.emplace_back(classify(*graph_, *tensor, tensor->body)), *settings_);
    }
    choose_storage(*graph_, groups, *settings_);
    propagate_layouts(*graph_, groups);
    chain_products(*graph_, groups, *settings_);
    split_statistics(*graph_, groups, *settings_);
    split_reductions(*graph_, groups, *settings_);
    fold_scales(*graph_, groups);
    for (const Group& group : groups) groups_[group.result] = &group;
    order_steps();
    find_overlaps();
    plan_memory();
    for (Tensor* tensor : results_) add_step(*tensor);
    return std::move(plan_);
  }

 private:
  struct Place {
    std::size_t base;
    std::int64_t offset = 0;
  };

  // Those of all checks become one more output.
  void gather_faults() {
    std::vector<Tensor*> parts;
    for (const IndexCheck& check : graph_->index_checks) {
      parts.push_back(check.faults);
      plan_.checked.emplace_back(check.faults->count(), check.name);
    }
    if (parts.empty()) return;
    Tensor& joined = graph_->join(parts, 0);
    Tensor& all = joined.has_parts() ? joined : graph_->stored(joined);
    for (Tensor* part : all.has_parts() ? all.parts : std::vector{&all}) part->name = "the check of indices";
    graph_->outputs.push_back(&all);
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

  // A generated kernel that needs nothing of the last few runs beside them. Each of those has waited for all before it,
  // or runs beside them too. A copy that may be skipped would break that chain.
  void find_overlaps() {
    constexpr std::size_t most_together = 4;
    if (!settings_->facts().target.has("sm_90")) return;
    std::set<Tensor*> written;
    for (std::size_t step = 0, first = 0; step < results_.size(); ++step) {
      Tensor& result = *results_[step];
      const bool is_plain = groups_.contains(&result) && std::ranges::count(graph_->outputs, result.host) == 0 &&
                            root_of(result).role != Role::updated;
      const auto is_written = [&](Tensor* source) { return written.contains(&root_of(*source)); };
      if (is_plain && !written.empty() && step - first < most_together &&
          std::ranges::none_of(reads_of(result), is_written)) {
        overlaps_[&result] = static_cast<int>(first);
      } else {
        written.clear();
        first = step;
      }
      if (is_plain) written.insert(&root_of(result));
    }
  }

  // An output that starts as a copy of an input may lie over it, unless that would change what a later step reads.
  [[nodiscard]] std::optional<std::size_t> input_under(Tensor& output) const {
    Tensor* input = output.has_parts() ? copied_source(output.parts[0]->body, output.parts[0]->shape) : nullptr;
    if (input == nullptr || input->role != Role::input || input->dtype != output.dtype) return std::nullopt;
    const auto reads_it = [&](Tensor* result) { return std::ranges::count(reads_of(*result), input) > 0; };
    if (output.role == Role::updated &&
        std::any_of(std::ranges::find(results_, output.parts[1]), results_.end(), reads_it))
      return std::nullopt;
    return places_.at(input).base;
  }

  void plan_memory() {
    for (const auto& ports : {graph_->inputs, graph_->outputs}) {
      for (Tensor* port : ports) {
        if (port->role != Role::weight && !port->is_known()) places_[port] = {port_count_};
        ++port_count_;
      }
    }
    std::vector<LiveRange> live_ranges;
    std::map<Tensor*, std::size_t> numbers;
    std::set<Tensor*> used;
    const auto use = [&](Tensor& tensor, int step) {
      Tensor& root = **used.insert(&root_of(tensor)).first;
      if (!on_cpu_ && root.count() > most_on_gpu)
        throw value_error("a tensor of shape {} is too large for a GPU's kernels, which count to 2^31",
                          bracketed(root.shape));
      if (root.is_constant || places_.contains(&root)) return;
      if (numbers.try_emplace(&root, live_ranges.size()).second)
        live_ranges.push_back({product(root.count().most(), size_of(root.storage)),
                               overlaps_.contains(&tensor) ? overlaps_.at(&tensor) : step, step});
      live_ranges[numbers[&root]].last = step;
    };
    for (int step = 0; step < std::ssize(results_); ++step) {
      use(*results_[step], step);
      for (Tensor* source : reads_of(*results_[step])) use(*source, step);
    }
    plan_.arena_size = place_live_ranges(live_ranges) + arena_slack;
    const auto layout_of = [&](Tensor* port) {
      const bool has_data = used.contains(port) && port->role != Role::weight && !port->is_constant;
      const Size span = has_data ? span_of(port->shape, port->strides) * size_of(port->dtype) : 0;
      return PortLayout{port->dtype, port->shape, port->strides, span, input_under(*port)};
    };
    std::ranges::transform(graph_->inputs, std::back_inserter(plan_.inputs), layout_of);
    std::ranges::transform(graph_->outputs, std::back_inserter(plan_.outputs), layout_of);
    for (const auto& [root, number] : numbers) places_[root] = {port_count_, live_ranges[number].offset};
  }

  std::byte* place_of_constant(Tensor& tensor) {
    if (device_ == nullptr) return nowhere(port_count_ + 1);
    const std::string key =
        text("{} {} {} {}", tensor.key.first, tensor.key.second, bracketed(tensor.strides), name_of(tensor.storage));
    Buffer buffer = shared_->constants[key].lock();
    if (!buffer) {
      Sizes shape;
      Exprs index(tensor.rank());
      for (const int position : tensor.order) shape.push_back(tensor.shape[position]);
      for (std::size_t i = 0; i < shape.size(); ++i)
        index[tensor.order[i]] = axis(static_cast<std::int64_t>(i), shape[i]);
      const Expr values = tensor.body ? substitute(tensor.body, axes_of(tensor.shape), index) : tensor(index);
      shared_->constants[key] = buffer = device_->allocate(tensor.count().hint() * size_of(tensor.storage));
      const Array folded = fold(values, shape, tensor.storage, on_cpu_ ? buffer.get() : nullptr);
      if (folded.memory) device_->upload(buffer.get(), folded.view.data, bytes_of(folded.view), nullptr);
    }
    plan_.held.push_back(buffer);
    return static_cast<std::byte*>(buffer.get());
  }

  // Notes what the step then depends on.
  LateView view_of(Step& step, const Window& window) {
    Tensor& tensor = *window.tensor;
    LateView view{std::nullopt,   (tensor.offset + window.offset) * size_of(tensor.storage),
                  tensor.storage, window.shape,
                  window.strides, (device_ != nullptr ? device_->facts : settings_->facts()).memory};
    if (tensor.is_constant) {
      view.offset += std::bit_cast<std::intptr_t>(place_of_constant(tensor));
    } else {
      const Place& place = places_.at(&root_of(tensor));
      view.base = *step.bases.insert(place.base).first;
      view.offset += place.offset;
    }
    step.varies |= !view.offset.is_fixed() || !are_fixed(view.shape) || !are_fixed(view.strides);
    return view;
  }

  std::shared_ptr<Weight> weight_of(const Tensor& tensor) {
    std::shared_ptr<Weight> weight = shared_->weights[tensor.key].lock();
    if (weight) return weight;
    const Weight on_host = tensor.pack();
    if (device_ == nullptr || !on_cpu_) shared_->packing.merge(packing_kernels(on_host.packed()));
    shared_->weights[tensor.key] = weight = std::make_shared<Weight>(
        device_ != nullptr ? on_host.to(device_->facts.name)
                           : described_for(settings_->facts(), source_of(on_host), on_host.shape()));
    return weight;
  }

  using WithWeight = std::function<LaunchList(const Binding&, const Weight&)>;

  // A Weight among the inputs is known only at each run, and may have to come from another tier.
  void set_launches(Step& step, Tensor& tensor, const WithWeight& prepare) {
    if (tensor.pack) {
      step.launches = [prepare, weight = weight_of(tensor)](const Binding& binding) {
        return prepare(binding, *weight);
      };
      return;
    }
    const std::size_t input = std::ranges::find(graph_->inputs, &tensor) - graph_->inputs.begin();
    step.launches = [prepare, input](const Binding& binding) {
      LaunchList list;
      list.add([=](std::span<const ArrayView> /*none*/, Stream stream) {
        run_once(binding.weights.at(input), prepare(binding, binding.weights.at(input)), stream);
      });
      return list;
    };
  }

  void add_library(Step& step, Tensor& result) {
    const auto& [bias, residual, activation, gated] = result.epilogue;
    const LateView x = view_of(step, matrix_of(*result.parts[0]));
    std::tie(step.kind, step.sizes) = std::pair("library", Sizes{1, x.shape[0], result.parts[1]->shape[0], x.shape[1]});
    const Sizes shape{x.shape[0], step.sizes[2] / (gated ? 2 : 1)};
    const LateView y = view_of(step, {&result, shape, dense_strides(shape)});
    std::array<std::optional<LateView>, 2> added;
    if (bias != nullptr) added[0] = view_of(step, {bias, bias->shape, {1}});
    if (residual != nullptr) added[1] = view_of(step, matrix_of(*residual));
    const MatmulOptions common{.activation = activation, .gated = gated};
    set_launches(step, *result.parts[1], [=, choose = settings_->choose](const Binding& binding, const Weight& w) {
      MatmulOptions options = common;
      if (added[0]) options.bias = added[0]->at(binding);
      if (added[1]) options.residual = added[1]->at(binding);
      return matmul_launches(x.at(binding), w, y.at(binding), options, {choose});
    });
  }

  void add_generated(Step& step, const KernelText& text, bool overlaps) {
    std::vector<LateView> arrays;
    for (Tensor* tensor : text.tensors)
      arrays.push_back(view_of(step, {tensor, {span_of(shape_in_memory(*tensor), tensor->strides)}, {1}}));
    step.varies |= !text.sizes.empty();
    step.source = make_source("<model>", text.source(overlaps));
    auto& kernel = shared_->generated[step.source->text];
    if (!kernel) kernel = lazy({"", "fused", {}, {step.source}, settings_->bundled});
    // Blocks that start early take whatever room there is, and two on one multiprocessor would halve its reads.
    const bool multiplies = step.kind == "product" || step.kind == "chain";
    const Occupancy occupancy = multiplies && !overlaps ? Occupancy::over_half : Occupancy::any;
    std::vector<Argument> arguments;
    for (const LateView& array : arrays)
      arguments.emplace_back(array.blank(), !array.base || overlaps).exclusive = overlaps;
    arguments.resize(arrays.size() + text.sizes.size());
    if (!on_cpu_) arguments.emplace_back(std::ssize(plan_.steps) % 2);  // its direction
    step.update = [arrays, sizes = text.sizes](const Binding& binding, std::span<Argument> given) {
      for (std::size_t i = 0; i < arrays.size(); ++i) arrays[i].update(std::get<ArrayView>(given[i].value), binding);
      for (std::size_t i = 0; i < sizes.size(); ++i) given[arrays.size() + i] = sizes[i].at(binding.point);
    };
    step.launches = [launch = Launch{kernel, arguments, occupancy}, update = step.update](const Binding& binding) {
      LaunchList list;
      update(binding, list.launches.emplace_back(launch).arguments);
      return list;
    };
  }

  void add_group(Step& step, const Group& group) {
    const auto [kind, write] = kernel_for(group, on_cpu_);
    step.kind = kind;
    step.converts = step.kind == "copy" && changes_order(group);
    if (const auto& product = group.product)
      step.sizes = {count_of(product->batch), count_of(product->rows), count_of(product->columns),
                    count_of(product->k)};
    const KernelText kernel = write(*graph_, group, *settings_);
    if (!on_cpu_ && kernel.beyond_gpus)
      throw value_error("on the way to '{}' an index reaches {}, but a GPU's kernels count to 2^31", step.name,
                        *kernel.beyond_gpus);
    add_generated(step, kernel, overlaps_.contains(group.result));
  }

  // Where an output lies over its input, the copy has nothing to do.
  void skip_if_in_place(Step& step, Tensor& part) const {
    const std::size_t base = places_.at(&root_of(part)).base;
    if (part.host == nullptr || root_of(part).parts[0] != &part || base == port_count_) return;
    if (const std::optional<std::size_t> input = plan_.outputs[base - plan_.inputs.size()].extends) {
      step.update = nullptr;
      step.launches = [copy = step.launches, base, input](const Binding& binding) {
        return binding.bases[base] == binding.bases[*input] ? LaunchList{} : copy(binding);
      };
    }
  }

  void add_step(Tensor& result) {
    Step step{"dequantize", {}, result.name, result.storage, shape_in_memory(result), result.order};
    for (const auto& [position, type] : result.operators) step.operators.push_back(type);
    for (Tensor* source : reads_of(result)) {
      if (source->role == Role::input) step.inputs.push_back(source->name);
      std::ranges::copy(writers_[&root_of(*source)], std::back_inserter(step.earlier));
    }
    writers_[&root_of(result)].push_back(plan_.steps.size());
    if (result.role == Role::weight) {
      const LateView y = view_of(step, {&result, result.shape, result.strides});
      set_launches(step, result,
                   [y](const Binding& binding, const Weight& w) { return dequantize_launches(w, y.at(binding)); });
    } else if (result.role == Role::product) {
      add_library(step, result);
    } else {
      add_group(step, *groups_.at(&result));
      skip_if_in_place(step, result);
    }
    plan_.steps.push_back(std::move(step));
  }

  Graph* graph_;
  const Settings* settings_;
  Device* device_;
  bool on_cpu_;
  Shared* shared_;
  Plan plan_;
  std::size_t port_count_ = 0;
  std::vector<Tensor*> results_;  // of the steps
  std::map<Tensor*, const Group*> groups_;
  std::map<Tensor*, int> overlaps_;  // the first step that the one which makes it runs beside
  std::map<Tensor*, Window> matrices_;
  std::map<Tensor*, Place> places_;
  std::map<Tensor*, std::vector<std::size_t>> writers_;
};

}  // namespace

Kernels Plan::kernels_at(const Point& point) const {
  Binding binding{point, {}};
  while (binding.bases.size() <= arena()) binding.bases.push_back(nowhere(binding.bases.size()));
  Kernels all;
  for (const Step& step : steps) all.merge(step.launches(binding).kernels());
  return all;
}

Plan make_plan(Graph& graph, const Settings& settings, Shared& shared) {
  std::erase_if(shared.constants, [](const auto& entry) { return entry.second.expired(); });
  return Planner(graph, settings, shared).run();
}

}  // namespace bitlathe::graph
