#include "ops/norm.hpp"

#include "ops/requests.hpp"

namespace bitlathe {

LaunchList norm_launches(const Device::Facts& device, const RmsNorm& norm) {
  const std::int64_t columns = device.target.family == Family::cpu ? cpu_norm_columns : norm.residual.shape[1];
  LaunchList list;
  list.add(lazy(rms_norm_request(norm.normed.dtype, columns)), norm.residual, norm.added, norm.added_weight,
           norm.weight, norm.rows, norm.normed, norm.scale, norm.epsilon);
  return list;
}

}  // namespace bitlathe
