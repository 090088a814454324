//! Any JSON is refused, or read as a booking that is read back the same and whose room can be worked out.

#![no_main]

use aliquot_cluster::{Booking, Card, Room};

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let Ok(Ok(booking)) = serde_json::from_slice(text).map(|stored| Booking::from_json(&stored)) else {
        return;
    };
    assert_eq!(Booking::from_json(&serde_json::to_value(&booking).unwrap()).unwrap(), booking);

    let room = Room { memory_mib: 16_000, cores: 100, seats: 50 };
    let card = Card { uuid: "GPU-0".into(), model: "A".into(), usable_mib: 16_000, room };
    for tenant in &booking.tenants {
        assert!(booking.mib_of(tenant, &card) > 0 && tenant.cores() <= 100);
        assert!(tenant.slots().end <= booking.slots());
        let booked = booking.room_on(tenant.first_slot, &card);
        assert!(tenant.slots().is_empty() || booked.cores >= tenant.cores() && booked.memory_mib > 0);
    }
});
