// Replaces the compiler's header, so that the AVX-512 source runs on any processor through SIMDe.
#pragma once
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/cmp.h>
#include <simde/x86/avx512/compress.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>

// Some releases of SIMDe misspell this alias.
#undef _mm512_maskz_compress_epi32
#define _mm512_maskz_compress_epi32 simde_mm512_maskz_compress_epi32
