#include "ops/norm.hpp"

#include "ops/requests.hpp"

namespace bitlathe {

LaunchList norm_launches(const Device::Facts& device, const RmsNorm& norm) {
  const std::array<Argument, 7> fields{
      norm.residual, norm.added,  Argument(norm.added_weight, true), Argument(norm.weight, true), norm.normed,
      norm.scale,    norm.epsilon};
  LaunchList list;
  if (device.target.family == Family::cpu) {
    list.add(lazy(cpu_norm_request()), fields);
  } else {
    list.add(lazy(gpu_norm_request(norm.normed.dtype, norm.normed.shape[1])), fields,
             std::int64_t{device.target.has("sm_90") ? device.processors : 0});
  }
  return list;
}

LaunchList gather_launches(const ArrayView& source, const ArrayView& rows, const ArrayView& target) {
  LaunchList list;
  list.add(lazy(gather_rows_request(source.dtype)), source, rows, target);
  return list;
}

}  // namespace bitlathe
