// An ONNX file, and the program that runs it.
#pragma once

#include "bitlathe/model.hpp"
#include "graph/onnx/file.hpp"
#include "graph/program.hpp"

namespace bitlathe {

struct CompiledModel {
  CompiledModel(graph::onnx::File given, const graph::Settings& settings);
  CompiledModel(const std::filesystem::path& path, const graph::Settings& settings);

  // In the model's order, once each is known to have the type and the shape that the model declares.
  [[nodiscard]] std::vector<graph::Input> in_order(const NamedViews& inputs) const;

  const graph::onnx::File file;
  graph::Program program;
  std::vector<std::filesystem::path> sources;  // its ONNX files or its bundle, which no output may replace
};

graph::Settings settings_for(const ModelOptions& options);

// What a saved model or a bundle holds of one: bytes by a word and a label, as saved_model.cpp lists them.
using ModelParts = std::map<std::string, std::map<std::string, Array>>;
ModelParts parts_of(const graph::onnx::File& file, const ModelOptions& options,
                    const std::vector<graph::Program::Outline>& outlines);

// `path` is what errors call it. `place` has the device and what goes with a bundle; the parts have the other settings.
std::shared_ptr<CompiledModel> model_from(ModelParts entries, const std::filesystem::path& path, graph::Settings place);

}  // namespace bitlathe
