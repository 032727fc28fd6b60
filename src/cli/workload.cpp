#include "cli/workload.hpp"

#include <unistd.h>

#include <iostream>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "base/types/format.hpp"
#include "bitlathe/weight.hpp"

namespace bitlathe::cli {
namespace {

Device& best_device() {
  for (const char* name : {"cuda", "hip"}) try {
      return device_named(name);
    } catch (const Error& error) {
      log(error.what());
    }
  return device_named("cpu");
}

std::vector<Shape> shapes_of(const std::vector<std::string>& given, bool on_gpu) {
  if (given.empty() && on_gpu)
    return {{4096, 4096}, {6144, 4096}, {28672, 4096}, {4096, 14336}, {8192, 8192}, {57344, 8192}, {8192, 28672}};
  if (given.empty()) return {{4096, 4096}, {14336, 4096}, {4096, 14336}};
  std::vector<Shape> shapes;
  for (const std::string& spelling : given) {
    const std::optional<Shape> shape = parse_shape(spelling);
    if (!shape || shape->size() != 2) throw value_error("--shape takes NxK, such as 4096x4096, not '{}'", spelling);
    shapes.push_back(*shape);
  }
  return shapes;
}

DType dtype_of(const std::string& given, bool on_gpu) {
  if (given.empty()) return on_gpu ? DType::float16 : DType::float32;
  const std::optional<DType> dtype = find_dtype(normalized(given));
  if (dtype != DType::float16 && dtype != DType::bfloat16 && dtype != DType::float32) {
    throw value_error("--dtype is '{}' but must be float16, bfloat16 or float32", given);
  }
  return dtype.value_or(DType::float32);
}

}  // namespace

Workload::Workload(const WorkloadOptions& options)
    : device(options.device.empty() ? &best_device() : &device_named(options.device)),
      on_gpu(device->facts.target.family != Family::cpu && !device->facts.target.has("on_cpu")),
      format(format_named(options.format).name),
      group_size(options.group_size == 0 ? std::nullopt : std::optional(options.group_size.value_or(usual_group_size))),
      dtype(dtype_of(options.dtype, on_gpu)),
      shapes(shapes_of(options.shapes, on_gpu)) {
  if (device->facts.target.simulated)
    throw value_error("the simulator's speed says nothing of a GPU's; use a real device, not {}", device->facts.name);
}

void show_progress(std::size_t done, std::size_t count) {
  constexpr std::size_t width = 30;
  if (isatty(STDERR_FILENO) == 0) return;
  const std::string bar = text("[{:<{}}] {}/{}", std::string(done * width / count, '#'), width, done, count);
  std::cerr << "\r\033[K" << (done < count ? bar : "") << std::flush;
}

}  // namespace bitlathe::cli
