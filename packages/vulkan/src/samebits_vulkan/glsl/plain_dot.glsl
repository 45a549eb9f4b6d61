// The dot product of four signed bytes, without the device feature for it.

int dot4(uint a, uint b, int sum) {
    UNROLL for (int bit = 0; bit < 32; bit += 8) {
        sum += bitfieldExtract(int(a), bit, 8) * bitfieldExtract(int(b), bit, 8);
    }
    return sum;
}
