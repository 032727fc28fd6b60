#include "cli/output.hpp"

#include <array>
#include <csignal>

#include "base/support/error.hpp"

namespace bitlathe::cli {
namespace {

constexpr std::array ending_signals{SIGINT, SIGTERM, SIGHUP};

volatile std::sig_atomic_t caught_signal = 0;

bool is_of_kind(const InputFile& file, const OutputKind& kind) try {
  return kind.is_earlier_one(file);
} catch (const Error&) {
  return false;
}

// One that the process was told to ignore stays so, as under nohup.
void handle_ending_signals(void (*handler)(int)) {
  for (const int number : ending_signals) {
    if (std::signal(number, handler) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

}  // namespace

void check_output(const std::filesystem::path& file, const OutputKind& kind, bool force,
                  std::span<const std::filesystem::path> sources) {
  for (const std::filesystem::path& source : sources) check_not_source(file, source);
  if (std::error_code missing; force || is_stream(file) || !is_regular_file(file, missing)) return;
  if (const InputFile old(file); old.size() > 0 && !is_of_kind(old, kind))
    throw value_error("'{}' exists and is not {}; choose another place, or give --force", file.string(), kind.name);
}

CleanInterrupt::CleanInterrupt() : cancellation_([] { return caught_signal != 0; }) {
  handle_ending_signals([](int number) { caught_signal = number; });
}

CleanInterrupt::~CleanInterrupt() {
  handle_ending_signals(SIG_DFL);
  if (caught_signal != 0) std::raise(caught_signal);
}

}  // namespace bitlathe::cli
