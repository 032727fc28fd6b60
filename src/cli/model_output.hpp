// Where `quantize` writes a model: a folder, a safetensors file or a GGUF file.
#pragma once

#include "checkpoints/gguf_writer.hpp"
#include "checkpoints/safetensors.hpp"

namespace bitlathe::cli {

enum class OutputForm : std::uint8_t { folder, safetensors, gguf };

OutputForm form_of_output(const std::filesystem::path& output);

// Until `finish`, whatever was there stays as it is.
class ModelOutput {
 public:
  // Throws if that would replace what it must not.
  ModelOutput(const checkpoints::Checkpoint& source, const std::filesystem::path& output, bool force);

  void add(const std::string& module, const WeightSource& weight);
  void copy(const std::string& name, const checkpoints::Entry& entry);
  void finish();

  const std::filesystem::path file;  // of the weights

 private:
  // It goes away again if it is left empty.
  struct NewFolder {
    ~NewFolder();

    std::filesystem::path path;
  };

  NewFolder new_folder_;
  std::map<std::filesystem::path, std::string> companions_;  // all else that a folder gets
  std::optional<checkpoints::SafetensorsWriter> safetensors_;
  std::optional<checkpoints::GgufWriter> gguf_;
};

}  // namespace bitlathe::cli
