// An ONNX file, and what runs it.
#pragma once

#include "bitlathe/model.hpp"
#include "graph/onnx/pipeline.hpp"

namespace bitlathe {

// What a saved model or a bundle holds of one: bytes by a word and a label, as saved_model.cpp lists them.
using ModelParts = std::map<std::string, std::map<std::string, Array>>;

struct CompiledModel {
  CompiledModel(graph::onnx::File given, const graph::Settings& settings, std::vector<graph::Outline> precedents = {});
  CompiledModel(const std::filesystem::path& path, const graph::Settings& settings);

  // For inputs of these shapes. Returns false if a shape depends on their values too.
  bool prepare(const std::vector<Shape>& shapes);

  std::map<std::string, Array> run(const NamedViews& inputs, const ModelRun& options, graph::Report* report = nullptr);

  const graph::onnx::File file;
  const std::vector<std::string> output_names;
  std::map<std::string, std::size_t> output_numbers;
  graph::Executor executor;
  graph::onnx::Pipeline pipeline{file, file, executor};
  std::vector<std::filesystem::path> sources;  // its ONNX files or its bundle, which no output may replace
  std::map<std::string, Array> binaries;       // that it was loaded with
};

graph::Settings settings_for(const ModelOptions& options);

// All but its kernels. Hold its executor's mutex.
ModelParts parts_of(const CompiledModel& model);

// `path` is what errors call it. `place` has the device and what goes with a bundle; the parts have the other settings.
std::shared_ptr<CompiledModel> model_from(ModelParts entries, const std::filesystem::path& path, graph::Settings place);

}  // namespace bitlathe
