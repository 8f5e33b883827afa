// One behaviour's term of the CHCF loss and its derivative, for a vector of pairs.
#pragma once

#include <type_traits>

#include "simd.h"

namespace fastmb {

enum class Penalty { kSquare, kLinear, kExp };

// Calls run(penalty, hinge) with both as compile-time constants.
template <class Run>
void dispatch_penalty(Penalty penalty, bool hinge, Run run) {
  const auto dispatch_hinge = [&](auto p) {
    hinge ? run(p, std::true_type{}) : run(p, std::false_type{});
  };
  if (penalty == Penalty::kSquare)
    return dispatch_hinge(std::integral_constant<Penalty, Penalty::kSquare>{});
  if (penalty == Penalty::kLinear)
    return dispatch_hinge(std::integral_constant<Penalty, Penalty::kLinear>{});
  dispatch_hinge(std::integral_constant<Penalty, Penalty::kExp>{});
}

// violation = score_coefficient R + bound_coefficient H G. For an unobserved pair these are 1,
// -alpha and lambda w.
struct Coefficients {
  Vec score_coefficient, bound_coefficient, weight;

  // Observed lanes are blended in, not corrected by a later subtraction: with exp, their negative
  // term could cause catastrophic cancellation.
  FASTMB_INLINE Coefficients blend_observed(IntVec masks, int behavior, float lambda) const {
    const IntVec is_observed = (masks & (1 << behavior)) != 0;
    return {is_observed ? splat(-1.f) : score_coefficient,
            is_observed ? splat(1.f) : bound_coefficient, is_observed ? splat(lambda) : weight};
  }
};

struct Term {
  Vec value;       // weight g(violation+), or weight g(|violation|) without the hinge
  Vec derivative;  // d value / d violation; 0 at the kink
};

template <Penalty P, bool UseHinge>
FASTMB_INLINE Term compute_penalty(Vec violation, Vec weight) {
  const Vec zero = {};
  if constexpr (P == Penalty::kSquare) {
    const Vec x = UseHinge ? max(violation, zero) : violation;
    return {weight * x * x, (weight + weight) * x};
  } else {
    const Vec x = UseHinge ? max(violation, zero) : abs(violation);
    const Vec value = P == Penalty::kExp ? expm1(x) : x;
    const Vec unmasked_derivative = P == Penalty::kExp ? mul_add(weight, value, weight) : weight;
    const Vec derivative = x > zero ? unmasked_derivative : zero;
    return {weight * value, UseHinge ? derivative : (violation < zero ? -derivative : derivative)};
  }
}

}  // namespace fastmb
