// What the queues and the tiers did, and when, in the JSON format of Chrome's traces.
#pragma once

#include <filesystem>
#include <string_view>

#include "runtime/engine.hpp"

namespace bitlathe::timeline {

// Throws at once if the path cannot be written.
void start(const std::filesystem::path& path);
void finish();

// The work that a stream gets from now until `end`, by the device's clock. It does nothing unless a timeline is being
// taken, and that keeps the first million.
class Span {
 public:
  Span(Engine& engine, Stream stream);

  void end(std::string_view track, std::string_view name) noexcept;

 private:
  Engine* engine_;
  Stream stream_;
  Moment began_;

  [[nodiscard]] Moment now() const noexcept;
};

}  // namespace bitlathe::timeline
