#pragma once

#include <map>

#include "base/support/files.hpp"
#include "checkpoints/checkpoint.hpp"

namespace bitlathe::checkpoints {

// Writes a GGUF file that has another's metadata and tensors, some of them newly quantized. It takes one at a time, in
// any order, and appears whole at `finish`.
class GgufWriter {
 public:
  // The source has GGUF's own names.
  GgufWriter(const std::filesystem::path& path, const Checkpoint& source);

  void copy(const std::string& name, const Entry& entry);
  void add(const std::string& module, const WeightSource& weight);  // whose scheme is one of ggml's
  void finish();

  static bool has_written(const Settings& metadata);

 private:
  void add_record(const std::string& name, const Shape& shape, std::string_view type);
  void append(std::string_view bytes);
  [[nodiscard]] std::string header() const;

  DraftFile file_;
  std::vector<std::pair<std::string, std::string>> metadata_;
  std::string records_;
  std::int64_t tensors_ = 0;
  std::int64_t data_start_ = 0;
  std::int64_t data_size_ = 0;
  std::map<std::string, std::int64_t, std::less<>> weights_by_type_;
};

}  // namespace bitlathe::checkpoints
