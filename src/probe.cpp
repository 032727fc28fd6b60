#include "bitlathe/probe.h"

#include <cstdio>

#include "base/support/environment.hpp"
#include "base/support/text.hpp"
#include "runtime/hardware/cuda_driver.hpp"
#include "runtime/hardware/hardware.hpp"
#include "runtime/hardware/hip_runtime.hpp"

namespace bitlathe {
namespace {

template <typename Work>
void attempt(const Work& work) {
  try {
    work();
  } catch (const std::exception& error) {
    log(error.what());
  }
}

std::string all_hardware() {
  std::string lines;
  const auto add = [&](const Hardware& found) {
    lines += text("{}\t{}\t{}\t{}\n", found.name, found.target.name, found.architecture, found.model);
  };
  const auto add_cards = [&](int (*count)(), Hardware (*card)(std::int64_t)) {
    attempt([&] {
      for (int ordinal = 0; ordinal < count(); ++ordinal) attempt([&] { add(card(ordinal)); });
    });
  };
  attempt([&] { add({"cpu", "the host's processor", cpu_target().architecture(), cpu_target()}); });
  add_cards(cuda::device_count, cuda_card);
  add_cards(hip::device_count, hip_card);
  return lines;
}

}  // namespace
}  // namespace bitlathe

size_t bitlathe_probe(char* report, size_t size) {
  return std::snprintf(report, size, "%s", bitlathe::all_hardware().c_str());
}
