/* The inner loops of the codecs. Each gives the same bits as its namesake in compression/loops.py. */
#include "vectors.h"

#define MAGNITUDE 0x7fffffff
#define SAMPLE 4096
#define BIN_BITS 10
#define WIDEST 48

INLINED int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

void codec_add(float *update, const float *residual, int64_t size, float factor) {
    /* The products are volatile, or the compiler would fuse them with the sums and round only once. */
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES) {
        volatile vec product = LOAD(residual + i) * factor;
        *(loose_vec *)(update + i) += product;
    }
    for (; i < size; i++) {
        volatile float product = residual[i] * factor;
        update[i] += product;
    }
}

/* The bits of the largest magnitude. As integers, magnitudes are in order, and what is not finite lies above them. */
int64_t codec_peak(const int32_t *values, int64_t size) {
    int32_t peak = 0;
    _Pragma("omp simd reduction(max:peak)") for (int64_t i = 0; i < size; i++)
        peak = (values[i] & MAGNITUDE) > peak ? values[i] & MAGNITUDE : peak;
    return peak;
}

/* A bit for each lane that is above `bar`. */
INLINED uint64_t lanes_above(ints keys, int32_t bar) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_cmpgt_epi32_mask((__m512i)keys, _mm512_set1_epi32(bar));
#elif LANES == 8 && defined(__AVX2__)
    return (uint64_t)_mm256_movemask_ps((__m256)(keys > bar));
#else
    uint64_t mask = 0;
    UNROLLED for (int l = 0; l < LANES; l++) mask |= (uint64_t)(keys[l] > bar) << l;
    return mask;
#endif
}

/* Lists the places and the magnitudes of the values whose magnitude is above `bar`, and counts them. */
static int64_t list_above(const int32_t *values, int64_t size, int32_t bar, int32_t *places, int32_t *keys) {
    int64_t count = 0, i = 0;
    for (; i + 64 <= size; i += 64) {
        uint64_t mask = 0;
        UNROLLED for (int l = 0; l < 64; l += LANES)
            mask |= lanes_above(*(const loose_ints *)(values + i + l) & MAGNITUDE, bar) << l;
        for (; mask; mask &= mask - 1) places[count++] = (int32_t)(i + __builtin_ctzll(mask));
    }
    for (; i < size; i++)
        if ((values[i] & MAGNITUDE) > bar) places[count++] = (int32_t)i;
    for (i = 0; i < count; i++) keys[i] = values[places[i]] & MAGNITUDE;
    return count;
}

/* The key of this `rank`, where the largest has 1. It overwrites the keys, and takes from `rank` those above that one. */
static int32_t key_of_rank(int32_t *keys, int64_t count, int64_t *rank) {
    for (;;) {
        int32_t low = MAGNITUDE, high = 0, bins[1 << BIN_BITS] = {0};
        _Pragma("omp simd reduction(min:low) reduction(max:high)") for (int64_t i = 0; i < count; i++) {
            low = keys[i] < low ? keys[i] : low;
            high = keys[i] > high ? keys[i] : high;
        }
        if (low == high) return low;
        int shift = bit_length((high - low) >> BIN_BITS), bin = (high - low) >> shift;
        for (int64_t i = 0; i < count; i++) bins[(keys[i] - low) >> shift]++;
        while (bins[bin] < *rank) *rank -= bins[bin--];
        int64_t kept = 0;
        for (int64_t i = 0; i < count; i++)
            if ((keys[i] - low) >> shift == bin) keys[kept++] = keys[i];
        count = kept;
    }
}

/* Writes the places of at most k values, from 1, and counts them. `places` and `keys` each have room for `size`. */
int64_t codec_largest(const int32_t *values, int64_t size, int64_t k, int32_t *places, int32_t *keys, int64_t *chosen) {
    /* A sample gives a bar that a few more than k are very likely to be above. */
    int64_t stride = size / SAMPLE | 1, sampled = 0, expected = k / stride + 1, deviation = 1;
    while (deviation * deviation < expected) deviation++;
    int64_t rank = expected + 4 * deviation + 4;
    int32_t bar = 0;
    if (stride > 3 && rank < size / stride) {
        for (int64_t i = 0; i < size; i += stride) keys[sampled++] = values[i] & MAGNITUDE;
        bar = key_of_rank(keys, sampled, &rank);
        bar -= bar > 0;
    }
    int64_t count = list_above(values, size, bar, places, keys), taken = 0, ties = k;
    if (count < k && bar) count = list_above(values, size, 0, places, keys);
    int32_t threshold = count > k ? key_of_rank(keys, count, &ties) : 0;
    for (int64_t i = 0; i < count && taken < k; i++) {
        int32_t key = values[places[i]] & MAGNITUDE;
        chosen[taken] = places[i];
        taken += key > threshold;
        if (__builtin_expect(key == threshold, 0)) taken += ties-- > 0;
    }
    return taken;
}

/* Bit 0 of a message is the highest of its first byte. */
INLINED uint64_t big_endian(uint64_t word) {
    return __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? word : __builtin_bswap64(word);
}

/* At least 57 bits from bit `at` on, at the top of a word. */
INLINED uint64_t bits_at(const uint8_t *data, int64_t at) {
    uint64_t word;
    memcpy(&word, data + (at >> 3), 8);
    return big_endian(word) << (at & 7);
}

typedef struct {
    uint8_t *next;
    /* The lowest `held` bits of `word` belong in the next byte. */
    uint64_t word;
    int held;
} Bits;

/* Appends a value of at most 56 bits, and zeros to the end of its last byte. */
INLINED void append(Bits *bits, uint64_t value, int width) {
    bits->word = bits->word << width | value;
    bits->held += width;
    uint64_t stored = big_endian(bits->word << 1 << (63 - bits->held));
    memcpy(bits->next, &stored, 8);
    bits->next += bits->held >> 3;
    bits->held &= 7;
}

INLINED int64_t gap_at(const int64_t *indices, int64_t i) { return i ? indices[i] - indices[i - 1] - 1 : indices[0]; }

INLINED int golomb_width(int64_t gap, int order) { return 63 - __builtin_clzll(gap + ((int64_t)1 << order)); }

/* The first byte of the gaps: whether they are in the exp-Golomb code, in its top bit, and the code's order. */
static int best_code(const int64_t *indices, int64_t count) {
    int64_t stride = count / SAMPLE + 1, sampled = 0, of_length[65] = {0}, sample[SAMPLE], shortest = INT64_MAX;
    for (int64_t i = 0; i < count; i += stride) of_length[bit_length(sample[sampled++] = gap_at(indices, i))]++;
    int mean = bit_length((indices[count - 1] + 1 - count) / count), median = 0, best = 0;
    for (int64_t below = of_length[0]; below <= sampled / 2;) below += of_length[++median];
    for (int option = 0; option < 5; option++) {
        int is_golomb = option >= 2, order = is_golomb ? median - (option - 2) : mean - (option + 1);
        order = order < 0 ? 0 : order;
        int64_t length = 0;
        if (is_golomb)
            for (int64_t i = 0; i < sampled; i++) length += 2 * golomb_width(sample[i], order) - order;
        else
            for (int64_t i = 0; i < sampled; i++) length += (sample[i] >> order) + order;
        if (length < shortest) shortest = length, best = is_golomb << 7 | order;
    }
    return best;
}

/* For at least one ascending index, below 2^31. `out` has room for 9 bytes each, and 16 more. Gives the length. */
int64_t codec_write_gaps(const int64_t *indices, int64_t count, uint8_t *out) {
    int code = out[0] = (uint8_t)best_code(indices, count), is_golomb = code >> 7, order = code & 127;
    Bits bits = {out + 1, 0, 0};
    for (int64_t i = 0; i < count; i++) {
        int64_t gap = gap_at(indices, i), zeros = is_golomb ? golomb_width(gap, order) - order : gap >> order;
        for (; zeros > WIDEST; zeros -= WIDEST) append(&bits, 0, WIDEST);
        append(&bits, 1, (int)zeros + 1);
    }
    for (int64_t i = 0; i < count; i++) {
        int64_t gap = gap_at(indices, i);
        int width = is_golomb ? golomb_width(gap, order) : order;
        append(&bits, (gap + ((int64_t)1 << order)) & (((int64_t)1 << width) - 1), width);
    }
    return bits.next - out + (bits.held > 0);
}

/* Whether `data` holds just `count` ascending indices below `size`. Eight zero bytes follow its `length`. */
int64_t codec_read_gaps(const uint8_t *data, int64_t length, int64_t code, int64_t count, int64_t size, int64_t *indices) {
    int is_golomb = (int)code >> 7, order = code & 127;
    int64_t found = 0, at = 0, index = -1;
    if (order > WIDEST) return 0;
    for (int64_t byte = 0; byte < length && found < count; byte += 8)
        for (uint64_t marks = bits_at(data, 8 * byte); marks && found < count;) {
            int place = __builtin_clzll(marks);
            indices[found++] = 8 * byte + place - at;
            at = 8 * byte + place + 1;
            marks ^= (uint64_t)1 << (63 - place);
        }
    if (found < count) return 0;
    int64_t most_zeros = is_golomb ? WIDEST - order : size >> order;
    for (int64_t i = 0; i < count; i++) {
        int64_t zeros = indices[i], width = is_golomb ? zeros + order : order;
        if (zeros > most_zeros || at + width > 8 * length) return 0;
        int64_t rest = (int64_t)(bits_at(data, at) >> 1 >> (63 - width));
        index += 1 + rest + (is_golomb ? ((int64_t)1 << width) - ((int64_t)1 << order) : zeros << order);
        if (index >= size) return 0;
        indices[i] = index;
        at += width;
    }
    return (at + 7) / 8 == length;
}
