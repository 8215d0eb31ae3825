// Division by a square root. The square root and the division take longer than the rest of an
// update, so where it is faster, one or both are replaced by a hardware estimate and a short
// series. Include vector.h, not this file.
namespace {

// c / √(1 - e), for the residual e = 1 - x·r² of an estimate r of 1/√x. One term of the series
// takes 12 bits to a float's precision, and three take 14 bits to a double's.
VECTOR_OP Vec<T> refine_rsqrt(Vec<T> c, Vec<T> e) {
  Vec<T> sum = c * splat<T>(1. / 2);
  if constexpr (!is_float32<T>)
    sum = muladd(muladd(c * splat<T>(5. / 16), e, c * splat<T>(3. / 8)), e, sum);
  return muladd(sum, e, c);
}

// w - c·y / √x, for a finite x above 0. Work on c alone is hoisted out of the caller's loop.
VECTOR_OP Vec<T> subtract_over_root(Vec<T> w, Vec<T> c, Vec<T> y, Vec<T> x) {
  if constexpr (EPS_INSIDE_METHOD<T> == Method::ESTIMATE_RSQRT) {
    Vec<T> r = estimate_rsqrt(x);
    Vec<T> e = subtract_product(splat<T>(1), x * r, r);
    return subtract_product(w, y * r, refine_rsqrt(c, e));
  } else {
    return subtract_product(w, c, y / square_root(x));
  }
}

// w - c·y / (√x + eps), for a finite x of 0 or more.
VECTOR_OP Vec<T> subtract_over_root_plus(Vec<T> w, Vec<T> c, Vec<T> y, Vec<T> x, Vec<T> eps) {
  Vec<T> one = splat<T>(1);
  if constexpr (EPS_OUTSIDE_METHOD<T> == Method::ESTIMATE_RSQRT) {
    Vec<T> r = estimate_rsqrt(x + splat(Limits<T>::min()));  // no 0·∞
    Vec<T> e = subtract_product(one, x * r, r);
    return subtract_product(w, c, y / muladd(x * r, refine_rsqrt(one, e), eps));
  } else if constexpr (EPS_OUTSIDE_METHOD<T> == Method::ESTIMATE_RECIPROCAL) {
    Vec<T> divisor = square_root(x) + eps, r = estimate_reciprocal(divisor);
    Vec<T> e = subtract_product(one, divisor, r);
    return subtract_product(w, y * r, muladd(c, e, c));
  } else {
    return subtract_product(w, c, y / (square_root(x) + eps));
  }
}

}  // namespace
