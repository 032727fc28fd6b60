#include "bundling/create.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "bundling/llm.hpp"
#include "bundling/matmuls.hpp"
#include "bundling/stored.hpp"
#include "compiler/lang/imports.hpp"
#include "graph/open_extents.hpp"
#include "jit/user_kernels.hpp"

namespace bitlathe::bundle {
namespace {

namespace fs = std::filesystem;

class Builder {
 public:
  explicit Builder(const Order& order) : order_(&order), unused_(order.constants) {}

  void add(TargetKernels& kernels, const std::string& source) {
    const std::size_t colon = source.rfind(':');
    const std::optional<Shape> shape = parse_shape(source.substr(colon + 1));
    const std::string extension = normalized(fs::path(source).extension().string());
    if (std::error_code missing; !fs::exists(source, missing)) {
      if (colon != std::string::npos && shape && shape->size() > 1)
        return add_format(kernels, source.substr(0, colon), *shape, *order_);
      throw value_error("'{}' is no file or folder, and no format with a shape, such as int4:4096x4096", source);
    }
    if (extension == ".py") return add_kernels(kernels, source);
    if (extension == ".onnx") return add_model(kernels, source);
    const bool has_layers = add_checkpoint(kernels, source, *order_);
    const std::optional<std::string> objection = add_language_model(kernels, source, *order_);
    has_language_model_ |= !objection;
    if (objection && !has_layers) {
      throw value_error(
          "'{}' has no quantized layers, which `bitlathe quantize` makes, and the engine does not run it: {}", source,
          *objection);
    }
  }

  void check_all_used() const {
    if (!unused_.empty()) throw value_error("no kernel has the constant '{}'", unused_.begin()->first);
    if (!has_model_ && ((order_->weights && !has_language_model_) || !order_->extents.empty()))
      throw value_error("--weights and --dim go with an ONNX file, and --weights also with a language model");
  }

  Draft draft;

 private:
  lang::Constants constants_for(const lang::Signature& signature) {
    lang::Constants taken;
    for (const auto& [name, value] : order_->constants) {
      const std::string first = name.substr(0, name.find('.'));
      if (std::ranges::count(signature.constants, first) +
              std::ranges::count(
                  signature.parameters, first,
                  [](const auto& parameter) { return parameter.name.substr(0, parameter.name.find('.')); }) ==
          0)
        continue;
      taken[name] = value;
      unused_.erase(name);
    }
    return taken;
  }

  // Files are known by their own names, so that it does not matter where they lay.
  void add_kernels(TargetKernels& kernels, const fs::path& file) {
    lang::Program program = lang::read_program(file);
    for (auto& source : program) {
      source =
          std::make_shared<SourceFile>(SourceFile{fs::path(source->name).filename(), source->text, source->first_line});
    }
    const Target& target = kernels.facts.target;
    for (const std::string& name : lang::kernels_of(program, target)) {
      const lang::Signature signature = lang::signature_of(program, name, target);
      const Request request{"", name, constants_for(signature), program};
      kernels.add(request);
      if (target.family != Family::cpu) kernels.add(unaligned(request, signature));
      store(draft, name, program);
    }
  }

  void add_model(TargetKernels& kernels, const fs::path& path) {
    if (order_->dtypes.size() > 1) throw value_error("a model takes one --dtype, not {}", order_->dtypes.size());
    if (order_->weights && order_->group_size != usual_group_size)
      throw value_error("--group-size does not go with --weights: a model's groups have {}", usual_group_size);
    has_model_ = true;
    graph::Settings settings = settings_for(
        {.weights = order_->weights, .dtype = order_->dtypes.empty() ? DType::float32 : order_->dtypes[0]});
    settings.device = nullptr;
    std::tie(settings.bundled, settings.choose) =
        std::pair(&target_named(kernels.facts.target.name), kernels.chooser());
    CompiledModel model(path, settings);
    for (const auto& given : order_->extents.empty() ? std::vector<std::vector<std::string>>(1) : order_->extents) {
      const graph::Extents extents = graph::extents_named(given, model.file.inputs);
      std::vector<Shape> shapes;
      for (const graph::onnx::Port& port : model.file.inputs) shapes.push_back(graph::shape_with(extents, port));
      if (!model.prepare(shapes))
        throw value_error("a shape in this model depends on an input's values, so it cannot be planned ahead");
    }
    kernels.add(model.executor.plans.all_kernels());
    store(draft, path.stem(), parts_of(model));
  }

  const Order* order_;
  lang::Constants unused_;
  bool has_model_ = false;
  bool has_language_model_ = false;
};

}  // namespace

Draft create(const Order& order, const std::function<void(std::size_t, std::size_t)>& progress) {
  std::set<const Target*> targets;
  for (const std::string& name : order.targets) {
    const Target& target = **targets.insert(&target_named(name)).first;
    if (target.name == "opencl" || target.family == Family::sycl)
      throw value_error("{} has no binary that could be shipped; the target spirv has", target.name);
  }
  Builder builder(order);
  const TuningTable tuned = plans_for_any_card(order.tuning);
  for (const Target* target : targets) {
    TargetKernels kernels(*target, tuned);
    for (const std::string& source : order.sources) builder.add(kernels, source);
    builder.check_all_used();
    kernels.add_to(builder.draft, progress);
  }
  return std::move(builder.draft);
}

}  // namespace bitlathe::bundle
