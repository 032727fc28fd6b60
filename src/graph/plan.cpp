#include "graph/plan.hpp"

#include <algorithm>
#include <set>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "bitlathe/matmul.hpp"
#include "graph/arena.hpp"
#include "graph/emit/kernels.hpp"
#include "graph/fold.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "weights/packed_weight.hpp"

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

struct Launch {
  Request request;
  std::vector<std::pair<ArrayView, bool>> arrays;  // and whether each is a constant
  Shape numbers;
  const Executable* executable = nullptr;

  void run(Stream stream) const {
    std::vector<Argument> arguments;
    arguments.reserve(arrays.size() + numbers.size());
    for (const auto& [array, is_constant] : arrays) arguments.emplace_back(array, is_constant);
    arguments.insert(arguments.end(), numbers.begin(), numbers.end());
    executable->run(arguments, stream);
  }
};

class Planner {
 public:
  Planner(Graph& graph, const Settings& settings, Shared& shared)
      : graph_(&graph), settings_(&settings), device_(settings.device), shared_(&shared) {}

  Plan run() {
    Tensor* faults = gather_faults();
    choose_library(*graph_, *settings_);
    fuse(*graph_, *settings_);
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
    compile();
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

  // The library's matmul takes any strides, so its x needs no copy if it is a matrix already.
  void order_steps() {
    std::set<Tensor*> loaded;
    for (Tensor* tensor : graph_->tensors) {
      if (tensor->body && !tensor->is_constant)
        std::ranges::copy(tensor->sources(), std::inserter(loaded, loaded.end()));
      if (tensor->role != Role::product) continue;
      Tensor* x = tensor->parts[0];
      const Expr body = flattened(x->body);
      const auto strides = body->kind == Kind::load ? linear_in(body->operands[0], axes_of(x->shape)) : std::nullopt;
      if (strides) matrices_.insert({x, {body->tensor, x->shape, {(*strides)[0], (*strides)[1]}, strides->back()}});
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
    return result.role == Role::product ? std::vector{matrix_of(*result.parts[0]).tensor} : result.sources();
  }

  void plan_memory() {
    std::vector<LiveRange> live_ranges;
    std::map<Tensor*, std::size_t> numbers;
    const auto use = [&](Tensor& tensor, int step) {
      Tensor& root = root_of(tensor);
      if (device_->facts.target.family != Family::cpu && root.count() > most_on_gpu)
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
    if (!shared_->arena || plan_.arena_size > shared_->arena_size) {
      const std::int64_t size = std::max(plan_.arena_size, shared_->arena_size * 3 / 2);
      std::tie(shared_->arena, shared_->arena_size) = std::pair(device_->allocate(size), size);
    }
    plan_.held.push_back(shared_->arena);
    for (const auto& [root, number] : numbers)
      places_[root] = static_cast<std::byte*>(shared_->arena.get()) + live_ranges[number].offset;
  }

  std::byte* place_of_constant(Tensor& tensor) {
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
      const Array folded =
          fold(values, shape, tensor.storage, device_->facts.target.family == Family::cpu ? buffer.get() : nullptr);
      if (folded.memory) device_->upload(buffer.get(), folded.view.data, bytes_of(folded.view), nullptr);
    }
    return static_cast<std::byte*>(plan_.held.emplace_back(buffer).get());
  }

  ArrayView view_of(const Window& window) {
    Tensor& tensor = *window.tensor;
    std::byte* first = tensor.is_constant ? place_of_constant(tensor) : places_.at(&root_of(tensor));
    return {first + (tensor.offset + window.offset) * size_of(tensor.storage), tensor.storage, window.shape,
            window.strides, device_->facts.memory};
  }

  std::function<const Weight&()> weight_of(Tensor& tensor) {
    if (!tensor.pack) return [given = given_weights_.at(&tensor)]() -> const Weight& { return **given; };
    std::shared_ptr<Weight> weight = shared_->weights[tensor.key].lock();
    if (!weight)
      shared_->weights[tensor.key] = weight = std::make_shared<Weight>(tensor.pack().to(device_->facts.name));
    return [weight]() -> const Weight& { return *weight; };
  }

  std::shared_ptr<Launch> launch_of(const KernelText& kernel) {
    std::string outline = kernel.form + std::string(kernel.values.size(), ' ');  // whatever its tiles
    std::erase_if(outline, [](char c) { return c >= '0' && c <= '9'; });
    const Key form = key_of(outline);
    auto& [values, open] =
        shared_->forms
            .try_emplace({form, counts_[form]++}, Shared::Form{kernel.values, std::vector<bool>(kernel.values.size())})
            .first->second;
    const auto launch = launches_.emplace_back(std::make_shared<Launch>());
    for (std::size_t i = 0; i < values.size(); ++i) {
      open[i] = open[i] || values[i] != kernel.values[i];
      if (open[i]) launch->numbers.push_back(kernel.values[i]);
    }
    if (device_->facts.target.family != Family::cpu) launch->numbers.push_back(std::ssize(plan_.steps) % 2);
    launch->request = {"", "fused", {}, {make_source("<model>", kernel.source(open))}, settings_->bundled};
    for (Tensor* tensor : kernel.tensors) {
      const std::int64_t count = extent_of(DType::uint8, tensor->shape, tensor->strides).end;
      launch->arrays.emplace_back(view_of({tensor, {count}, {1}}), tensor->is_constant);
    }
    return launch;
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
      step.run = [y, weight = weight_of(result)](Stream stream) { dequantize(weight().packed(), y, stream); };
    } else if (result.role == Role::product) {
      std::tie(step.kind, step.sizes) =
          std::pair("library", Shape{1, y.shape[0], y.shape[1], result.parts[0]->shape[1]});
      step.run = [x = view_of(matrix_of(*result.parts[0])), y, weight = weight_of(*result.parts[1])](Stream stream) {
        matmul(x, weight(), y, {.stream = stream});
      };
    } else {
      const Group& group = *groups_.at(&result);
      const auto& product = group.product;
      const auto [kind, write] = kernel_for(group, device_->facts.target.family == Family::cpu);
      step.kind = kind;
      step.converts = step.kind == "copy" && changes_order(group);
      if (product)
        step.sizes = {count_of(product->batch), count_of(product->rows), count_of(product->columns),
                      count_of(product->k)};
      const KernelText kernel = write(*graph_, group, *settings_);
      if (device_->facts.target.family != Family::cpu && kernel.largest_index > most_on_gpu)
        throw value_error("on the way to '{}' an index reaches {}, but a GPU's kernels count to 2^31", result.name,
                          kernel.largest_index);
      const auto launch = launch_of(kernel);
      step.source = launch->request.program[0];
      step.run = std::bind_front(&Launch::run, launch);
    }
    plan_.steps.push_back(std::move(step));
  }

  void compile() {
    std::map<std::string, std::vector<Launch*>> alike;
    for (const auto& launch : launches_) alike[launch->request.key()].push_back(launch.get());
    std::vector<const std::vector<Launch*>*> distinct;
    for (const auto& entry : alike) distinct.push_back(&entry.second);
    cpu::parallel_for(std::ssize(distinct), [&](std::int64_t i) {
      const Executable& executable = device_->executable(distinct[i]->front()->request);
      for (Launch* launch : *distinct[i])
        std::tie(launch->executable, launch->request) = std::pair(&executable, Request{});
    });
    for (const auto* launches : distinct) plan_.kernels.push_back(launches->front()->executable);
  }

  Graph* graph_;
  const Settings* settings_;
  Device* device_;
  Shared* shared_;
  Plan plan_;
  std::vector<Tensor*> results_;  // of the steps
  std::map<Tensor*, const Group*> groups_;
  std::map<Tensor*, Window> matrices_;
  std::map<Tensor*, std::byte*> places_;
  std::map<Tensor*, std::shared_ptr<std::optional<Weight>>> given_weights_;
  std::map<Tensor*, std::vector<std::string>> writers_;
  std::map<Key, int> counts_;
  std::vector<std::shared_ptr<Launch>> launches_;
};

}  // namespace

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
